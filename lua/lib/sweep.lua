-- sweep.lua: whether leases need guards (see guard.lua), and the removal of those that have
-- expired. A holder that crashes leaves its guard behind, so one call in eight looks at some.
--
-- Uses: call try match int now policy lacksRandom ledger
-- Defines: guarded

local guarded = ledger and policy ~= ''

if guarded and now % 8 == 0 then
  -- Any number is a valid cursor, and this one moves through the whole hash.
  local sample = lacksRandom == '0' and call('HRANDFIELD', ledger, '20', 'WITHVALUES') or
    call('HSCAN', ledger, int(math.floor(now / 1000) % 1048576), 'COUNT', '20')[2]
  for i = 1, #sample, 2 do
    local expires = match(sample[i + 1], '^(%d+) ')
    if expires and tonumber(expires) < now then try('HDEL', ledger, sample[i]) end
  end
end

