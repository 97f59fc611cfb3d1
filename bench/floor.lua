-- The least that Redis must do to take and release free locks; see floor.go.
--
-- KEYS has the ledger, the locks to take and the locks to release. ARGV has their owner
-- ids, how many are to be taken, whether to check the server, and whether it may evict.

local call, keys, args = redis.call, KEYS, ARGV
local count = #keys - 1
local ledger, taken, checks, guarded = keys[1], tonumber(args[count + 1]), args[count + 2] == '1', args[count + 3] == '1'

local guards = guarded and {}
for i = 1, guarded and count or 0 do guards[i] = 'guard:' .. keys[i + 1] end

if taken > 0 then
  -- In turn: is this the same server, is it closed, and what is the next fencing token?
  if checks and not string.find(call('INFO', 'replication'), 'role:master', 1, true) then error('a replica') end
  local time, fields = call('TIME'), call('HMGET', ledger, 'mark', 'closed', unpack(guards or {}, 1, guarded and taken or 0))
  local fence = string.format('%d', math.max(time[1] * 1000000 + time[2], (tonumber(fields[1]) or 0) + 1))
  if fields[2] or call('EXISTS', keys[2]) == 1 then error('busy') end
  call('HSET', keys[2], 'owner', args[1], 'count', '1', 'fence', fence, 'since', fence)
  call('PEXPIRE', keys[2], '30000')
  for i = 2, taken do
    if call('COPY', keys[2], keys[i + 1]) == 0 then error('busy') end
    call('HSET', keys[i + 1], 'owner', args[i])
  end
  local written = {'mark', fence}
  for i = 1, guarded and taken or 0 do written[2 * i + 1], written[2 * i + 2] = guards[i], fence .. args[i] end
  call('HSET', ledger, unpack(written))
end

if taken < count then
  for i = taken + 1, count do
    if call('HMGET', keys[i + 1], 'owner', 'next:')[1] ~= args[i] then error('not held') end
  end
  call('DEL', unpack(keys, taken + 2))
  if guarded then call('HDEL', ledger, unpack(guards, taken + 1)) end
end
return 1
