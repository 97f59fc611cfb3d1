-- server.lua: check what the caller believes about this server, before anything
-- is written. The client reconnects without telling us, so only the script
-- itself can be sure where it runs. What follows from the beliefs is decided in
-- Go, by internal/server.
--
-- Arguments
--   ARGV[1]  the eviction policy, or '' if the server never evicts
--   ARGV[2]  "history followers run term stamp ttl flags closures"
--     history    the replication id, which a restart or a promotion changes;
--                '-' if INFO has none to give
--     followers  how many replicas and tools receive the replication stream
--     run        the run id, or '-'
--     term       tells apart the times that one run has been the primary: the
--                start of the run id, then that of the history it was promoted from
--     stamp      that of the record in this ledger; '-' if it keeps none
--     ttl        the longest TTL among this request's operations, in ms
--     flags      three digits, each 1 if: a replica could be promoted; the
--                eviction policy is to be compared too; the caller finds the
--                server closed
--     closures   see ledger.lua
-- Results
--   If a belief is wrong, the script ends here with an empty list, and the
--   caller runs survey.lua.

local policy = ARGV[1]
local history, followers, run, term, stamp, callTTL, replicated, recheck, closedToCaller, closures =
  match(ARGV[2], '^([^ ]+) (%d+) ([^ ]+) ([^ ]+) ([^ ]+) (%d+) (.)(.)(.)(.*)')
replicated = replicated == '1'
closedToCaller = closedToCaller == '1'

if history ~= '-' then
  local info = pcallRedis('INFO', 'replication')
  if type(info) ~= 'string' then return {} end
  -- One search settles both questions where the lines are in Redis's order.
  if not find(info, 'role:master\r\nconnected_slaves:' .. followers .. '\r', 1, true) then
    if find(info, 'role:slave', 1, true) then return {err = READONLY} end
    if (match(info, 'connected_slaves:(%d+)') or '0') ~= followers then return {} end
  end
  if not find(info, 'master_replid:' .. history, 1, true) then return {} end
  if recheck == '1' then
    local current = match(call('INFO', 'memory'), 'maxmemory_policy:([%w-]+)') or 'noeviction'
    if current ~= (policy == '' and 'noeviction' or policy) then return {} end
  end
end

local time = call('TIME')
local now = time[1] * 1000000 + time[2] -- in microseconds, like every time stored
