-- acquire.lua: take a lock with a count of 1, or a place in its line. Safe to repeat.
-- acquire_free.lua has run first. A holder that locks again runs reenter.lua.
--
-- Arguments
--   owner   the owner id of the new lease
--   expiry  ms that the lock lasts
--   detail  '' or "many" to stay out of the line, or "ttl sent hears many". sent is the caller's
--           send time, which a hand-over echoes; 0 asks for a bare wake-up.
--           hears is 'listens', or 'polls' if this server will not show its subscription.
--           many is 1 if other goroutines are likely to want the lease next.
-- Results
--   DONE                     granted, with this call's fencing tokens (see lib/batch.lua)
--   {DONE, first, last}      granted earlier, with these tokens
--   {BUSY, left, age}        ms until it is free, and ms held; -1 if unknown
--   {CLOSED, left, because}  nothing is granted for left ms; see lib/ledger.lua
--   {NOT_A_LOCK}
--
-- Uses: call int DONE BUSY forEachLock now mark closedUntil refuseClosed longestTTL
--   guardOf expire lastFence lastFenceText takeFences contend missed firstFence

local function acquire(key, owner, expiry, detail)
  if missed and not missed[owner] then return DONE end
  if closedUntil > now then return refuseClosed() end
  local left = call('PTTL', key)
  if left ~= -2 then return contend(key, owner, expiry, detail, left) or acquire(key, owner, expiry, detail) end

  local guardOwner, guardLeft = guardOf(key)
  if guardOwner and guardOwner ~= owner then return {BUSY, guardLeft, -1} end -- it is held, although it was evicted
  takeFences(0)
  call('HSET', key, 'owner', owner, 'count', '1', 'fence', int(firstFence or lastFence), 'since', lastFenceText)
  -- With a guard of its own, this is a late copy of a request; the guard may be a borrower's lease too.
  expire(key, owner, guardOwner and int(math.max(guardLeft, tonumber(expiry))) or expiry)
  return DONE
end

return forEachLock(acquire, function() return firstFence or lastFence or 0, mark, longestTTL end)
