-- revoke.lua: refuse a lease's renewals from now on. Its holder may be working, so
-- the lock stays taken until that one releases it or it expires. Safe to repeat.
--
-- Arguments
--   owner  the owner id of the lease to revoke, or that of a shared lock to revoke all its seats
-- Results
--   DONE       revoked; a minimum hold or a detached one, which nobody works under, has ended
--   NOT_OWNER
--
-- Uses: call try unpack int NOT_OWNER DONE forEachLock now ledger mark longestTTL expire handOver parseGroup
--   KEPT WITHDRAWN seatsIn storeSeat dropSeat seatOf settle readShared

-- Holders look at this twice a second, and renew when it changes; see check.lua.
local function tellHolders()
  if ledger then try('HSET', ledger, 'renew', int(now)) end
end

local function revokeSeat(lock, seat)
  if seat.state == KEPT then return dropSeat(lock, seat) end
  seat.state = WITHDRAWN
  storeSeat(lock, seat)
end

local function revokeShared(lock, owner)
  call('HDEL', lock.key, 'seq') -- a script that has deleted something may go on when memory is full
  if owner == lock.owner then
    for _, ring in ipairs(lock.rings) do
      for seat in seatsIn(lock.key, ring) do revokeSeat(lock, seat) end
    end
  else
    local seat = seatOf(lock, owner)
    if not seat then return NOT_OWNER end
    revokeSeat(lock, seat)
  end
  settle(lock)
  tellHolders()
  return DONE
end

local function revoke(key, owner)
  local shared = readShared(key)
  if shared then return revokeShared(shared, owner) end
  local holder, count, fence, since, members = unpack(try('HMGET', key, 'owner', 'count', 'fence', 'since', 'members'))
  if holder ~= owner or not (fence and since) then return NOT_OWNER end
  if ledger then call('HDEL', ledger, 'ticket:' .. key) end
  local group = members and parseGroup(members, owner, now)
  if count == '0' or group and #group == 0 then
    handOver(key, since)
  else
    -- A group's expiry may include a minimum hold, which ends here.
    local left = group and 0 or call('PTTL', key)
    for _, member in ipairs(group or {}) do left = math.max(left, math.ceil((member.expires - now) / 1000)) end
    -- Take the owner out of the guard, or after an eviction it would get its lock back unrevoked.
    if left > 0 then expire(key, '', int(left)) end
    call('HSET', key, 'revoked', '1')
    tellHolders()
  end
  return DONE
end

return forEachLock(revoke, function() return 0, mark, longestTTL end)
