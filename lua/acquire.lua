-- acquire.lua: take a lock with a count of 1, or a place in its line. Safe to repeat.
-- A holder that locks again runs reenter.lua.
--
-- Arguments
--   owner   the owner id of the new lease
--   expiry  ms that the lock lasts
--   detail  '' to stay out of the line, or "ttl sent hears many". sent is the caller's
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
-- Uses: call try int DONE BUSY forEachLock now lacksCopy mark closedUntil refuseClosed longestTTL
--   guard guardOf expire lastFenceText takeFences contend

local firstFence, firstFenceText
local markBefore = mark -- a hand-over in this call raises it
-- The lock that the operation just before created. No other may be copied: a
-- later one in the same call can have put a waiter in its line.
local created

local function acquire(key, owner, expiry, detail)
  local model = created
  created = nil
  if closedUntil > now then return refuseClosed() end

  local guardOwner, guardLeft = guardOf(key)
  local heldThoughEvicted = guardOwner and guardOwner ~= owner
  -- One command finds the key free and gives it the fields and the expiry.
  if model and lacksCopy == '0' and not guardOwner and try('COPY', model, key) == 1 then
    call('HSET', key, 'owner', owner)
    guard(key, owner, expiry)
    created = key
    return DONE
  end

  local left = call('PTTL', key)
  if left == -2 then
    if heldThoughEvicted then return {BUSY, guardLeft, -1} end
    if not firstFence then
      firstFence = takeFences(string.sub(detail, -1) == '1' and markBefore or 0)
      firstFenceText = int(firstFence)
    end
    call('HSET', key, 'owner', owner, 'count', '1', 'fence', firstFenceText, 'since', lastFenceText)
    -- With a guard of its own, this is a late copy of a request; the guard may be a borrower's lease too.
    expire(key, owner, guardOwner and int(math.max(guardLeft, tonumber(expiry))) or expiry)
    created = not guardOwner and key
    return DONE
  end
  return contend(key, owner, expiry, detail, left) or acquire(key, owner, expiry, detail)
end

return forEachLock(acquire, function() return firstFence or 0, mark, longestTTL end)
