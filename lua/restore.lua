-- restore.lua: give a live holder back the hash that Redis forgot, if nobody
-- can have had the lock since.
--
-- Arguments
--   owner     the holder's token
--   last      its greatest fencing token
--   survived  whether its lease was last confirmed by another server, or by this
--             one before a restart
-- Results
--   true if the hash is the holder's again, still without an expiry

local function restore(key, owner, last, survived)
  if not ledger then return false end
  -- In both cases this ledger has seen no grant since the server forgot.
  local primaryAgain = grantTerm and grantTerm ~= term and string.sub(grantTerm, 1, 8) == string.sub(term, 1, 8)
  local replaced = survived and (grantRun ~= run or primaryAgain) and grantRun ~= '-'
  local emptied = evictedAt and not grantRun
  if call('EXISTS', key) == 1 then
    -- A snapshot or a replica that lagged may have brought back an earlier holder.
    local f = pcallRedis('HMGET', key, 'owner', 'fence', 'since')
    local earlier = f[1] and f[2] and tonumber(f[3] or '') and tonumber(f[3]) < tonumber(last)
    if not (earlier and (replaced or emptied)) then return false end
  elseif not replaced then
    local guardOwner = guardOf(key)
    if guardOwner ~= owner and (guardOwner or not emptied) then return false end
  end
  call('DEL', key)
  call('HSET', key, 'owner', owner, 'count', '1', 'fence', last, 'since', last)
  if tonumber(last) > mark and not top then
    mark = tonumber(last)
    call('HSET', ledger, 'mark', last)
  end
  return true
end
