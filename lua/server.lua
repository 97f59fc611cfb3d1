-- server.lua: check what the caller believes about this server, before anything
-- is written. The client reconnects without telling us, so only the script
-- itself can be sure where it runs.
--
-- Arguments
--   ARGV[1]  the eviction policy, or '' if the server never evicts
--   ARGV[2]  "history replicated recheck run uptime ttl heardOf closeFor"
--     history     the replication id, which a restart or a promotion changes;
--                 '-' if INFO has none to give
--     replicated  1 if a replica is online
--     recheck     1 to compare the eviction policy too
--     run         the run id, or '-'
--     uptime      ms since the server started, at least
--     ttl         the longest TTL among this request's operations, in ms
--     heardOf     the longest TTL that the caller has lately heard of, in ms
--     closeFor    ms for which nothing may be granted
-- Results
--   If the belief is wrong, the script ends here with {info}: the text of INFO,
--   or its error.

local policy = ARGV[1]
local history, replicated, recheck, run, uptime, callTTL, heardOf, closeFor =
  match(ARGV[2], '^(%S+) (%d) (%d) (%S+) (%d+) (%d+) (%d+) (%d+)')
replicated = replicated == '1'

if history ~= '-' then
  local info = pcallRedis('INFO', 'replication')
  local believed = type(info) == 'string'
  if believed and find(info, 'role:slave', 1, true) then return {err = READONLY} end
  believed = believed and find(info, 'master_replid:' .. history, 1, true)
    and (find(info, 'state=online', 1, true) ~= nil) == replicated
  if believed and recheck == '1' then
    local current = match(call('INFO', 'memory'), 'maxmemory_policy:([%w-]+)') or 'noeviction'
    believed = current == (policy == '' and 'noeviction' or policy)
  end
  if not believed then
    info = pcallRedis('INFO')
    return {type(info) == 'table' and info.err or info}
  end
end

local time = call('TIME')
local now = time[1] * 1000000 + time[2] -- in microseconds, like every time stored
