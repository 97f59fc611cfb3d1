-- restore.lua: give a live holder back the hash that Redis forgot, if nobody
-- can have had the lock since.
--
-- Arguments
--   owner     the holder's token
--   last      its greatest fencing token
--   survived  whether its lease is older than this run of the server
-- Results
--   true if the hash is the holder's again, still without an expiry

local function restore(key, owner, last, survived)
  if not ledger then return false end
  local exists = call('EXISTS', key) == 1
  if survived and grantRun ~= run and grantRun ~= '-' then
    if exists then
      -- A snapshot may have brought back an earlier holder.
      local f = pcallRedis('HMGET', key, 'owner', 'fence', 'since')
      if not (f[1] and f[2] and tonumber(f[3] or '') and tonumber(f[3]) < tonumber(last)) then return false end
    end
  elseif exists or guardOf(key) ~= owner then
    return false
  end
  call('DEL', key)
  call('HSET', key, 'owner', owner, 'count', '1', 'fence', last, 'since', last)
  if tonumber(last) > mark and not top then
    mark = tonumber(last)
    call('HSET', ledger, 'mark', last)
  end
  return true
end
