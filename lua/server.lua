-- server.lua: what the caller believes about this server, and the check of it.
--
-- A script is this file, the helpers that its operation needs, the operation,
-- and batch.lua.
--
-- Arguments
--   ARGV[1]  the eviction policy, or '' if the server never evicts
--   ARGV[2]  "history replicated recheck run uptime ttl longest closeFor"
--     history     the replication id; '-' if INFO has none to give
--     replicated  1 if a replica is online
--     recheck     1 to compare the eviction policy too
--     run         the run id
--     uptime      ms since the server started, at least
--     ttl         the longest TTL among this call's operations, in ms
--     longest     the longest TTL that the caller has lately heard of, in ms
--     closeFor    ms for which nothing may be granted
-- Results
--   checkServer raises STALE if the belief is wrong, and READONLY on a replica.

local call, pcallRedis, find, format, match = redis.call, redis.pcall, string.find, string.format, string.match
local policy = ARGV[1]

-- Lua's own conversion keeps 14 digits, and a time in microseconds has 16.
local function int(n) return format('%d', n) end

-- The client reconnects without telling us, so only the script itself can be
-- sure which server it runs on. A restart or a promotion changes the
-- replication id.
local function checkServer(history, replicated, recheck)
  if history == '-' then return end
  local info = pcallRedis('INFO', 'replication')
  if type(info) ~= 'string' then error('STALE', 0) end
  if find(info, 'role:slave', 1, true) then error('READONLY', 0) end
  if not find(info, 'master_replid:' .. history, 1, true)
      or (find(info, 'state=online', 1, true) ~= nil) ~= replicated then
    error('STALE', 0)
  end
  if recheck then
    local current = match(call('INFO', 'memory'), 'maxmemory_policy:([%w-]+)') or 'noeviction'
    if current ~= (policy == '' and 'noeviction' or policy) then error('STALE', 0) end
  end
end
