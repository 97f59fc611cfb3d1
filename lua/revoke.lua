-- revoke.lua: refuse a lease's renewals from now on. The lock stays closed
-- until its holder releases it or it expires. Safe to repeat.
--
-- Arguments
--   token  the owner token of the lease to revoke
-- Results
--   1  revoked; a minimum hold, whose holder has left, has ended
--   0  the lock is not that lease's

local function operation(key, token)
  local f = pcallRedis('HMGET', key, 'owner', 'count', 'fence', 'since')
  if f[1] ~= token or not (f[3] and f[4]) then return 0 end
  if f[2] == '0' then
    handOver(key, f[4])
  else
    -- Without an owner in its guard, an eviction cannot undo this.
    local left = call('PTTL', key)
    if left > 0 then expire(key, '', int(left)) end
    call('HSET', key, 'revoked', '1')
  end
  return 1
end
