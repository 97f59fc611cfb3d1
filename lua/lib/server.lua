-- server.lua: check what the caller assumes about this server, before anything is
-- written. go-redis reconnects without telling it, so after a restart or a failover
-- only the script itself can be sure where it runs. What follows from such a change
-- is decided in Go, by internal/server.
--
-- Arguments
--   ARGV[1]  the eviction policy; '' if the server never evicts, 'unknown' if it does not say
--   ARGV[2]  "lacks flags history followers run primaryID stamp ttl closure losses"
--     lacks      five digits, each 1 if scripts may not use: TIME, INFO,
--                HRANDFIELD, COPY, PUBSUB
--     flags      three digits, each 1 if: a replica could be promoted; the
--                eviction policy is to be compared too; the caller finds the
--                server closed
--     history    the replication id, which a restart or a promotion changes
--     followers  how many replicas and tools receive the replication stream
--     run        the run id. It and the two before it are '-' if INFO has none
--     primaryID  tells apart the times that one run has been the primary: the start
--                of the run id, then that of the history it was promoted from
--     stamp      that of the server's record in this ledger; '-' if it keeps none
--     ttl        the longest TTL among this request's operations, in ms
--     closure, losses  see ledger.lua
-- Results
--   If an assumption is wrong, the script ends here with an empty list, and the
--   caller runs survey.lua.
--
-- Uses: call try find match READONLY readClock
-- Defines: now policy lacksRandom lacksCopy lacksPubSub replicated closedToCaller
--   run primaryID stamp callTTL closure losses

local now, lacksRandom, lacksCopy, lacksPubSub, replicated, closedToCaller, run, primaryID, stamp, callTTL, closure, losses
local policy = ARGV[1]

do
  local lacksTime, lacksInfo, recheck, history, followers
  lacksTime, lacksInfo, lacksRandom, lacksCopy, lacksPubSub, replicated, recheck, closedToCaller,
    history, followers, run, primaryID, stamp, callTTL, closure, losses =
    match(ARGV[2], '^(.)(.)(.)(.)(.) (.)(.)(.) ([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) (%d+) ([^ ]+)(.*)')

  -- Where scripts lack INFO, the caller asks for it after the script, and checks the same.
  if lacksInfo == '0' then
    if followers ~= '-' then
      local info = try('INFO', 'replication')
      if type(info) ~= 'string' then return {} end
      -- One search settles both questions where the lines are in Redis's order.
      if not find(info, 'role:master\r\nconnected_slaves:' .. followers .. '\r', 1, true) then
        if find(info, 'role:slave', 1, true) then return {err = READONLY} end
        if match(info, 'connected_slaves:(%d+)') ~= followers then return {} end
      end
      if history ~= '-' and not find(info, 'master_replid:' .. history, 1, true) then return {} end
    end
    if history == '-' and run ~= '-' and not find(call('INFO', 'server'), 'run_id:' .. run, 1, true) then return {} end
    if recheck == '1' then
      local current = match(call('INFO', 'memory'), 'maxmemory_policy:([%w-]+)')
      if current ~= (policy == '' and 'noeviction' or policy) then return {} end
    end
  end
  now = readClock(lacksTime == '1')
end

