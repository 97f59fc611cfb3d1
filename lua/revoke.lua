-- revoke.lua: refuse a lease's renewals from now on. Its holder may be working, so
-- the lock stays taken until that one releases it or it expires. Safe to repeat.
--
-- Arguments
--   owner  the owner id of the lease to revoke, or that of a shared lock to revoke all its seats
-- Results
--   DONE       revoked; a minimum hold or a detached one, which nobody works under, has ended
--   NOT_OWNER
--
-- Uses: call try unpack int NOT_OWNER DONE forEachLock now ledger mark longestTTL expire handOver parseGroup endOfGroup
--   KEPT WITHDRAWN seatsIn storeSeat placeSeat dropSeat seatOf settle readShared

-- Holders look at this twice a second, and renew when it changes; see check.lua.
local function tellHolders()
  if ledger then try('HSET', ledger, 'renew', int(now)) end
end

local function revokeSeat(lock, seat)
  local group = parseGroup(call('HGET', lock.key, 'members:' .. seat.tag) or '', seat.id, now)
  if seat.state == KEPT or group and #group == 0 then return dropSeat(lock, seat) end
  seat.state = WITHDRAWN
  if not group then return storeSeat(lock, seat) end
  group.keepUntil = 0
  placeSeat(lock, seat, math.ceil((endOfGroup(group) - now) / 1000))
end

local function revokeShared(lock, owner)
  call('HDEL', lock.key, 'seq') -- a script that has deleted something may go on when memory is full
  if owner == lock.owner then
    local all = {} -- first, since a seat may move to another ring
    for _, ring in ipairs(lock.rings) do
      for seat in seatsIn(lock.key, ring) do all[#all + 1] = seat end
    end
    for _, seat in ipairs(all) do revokeSeat(lock, seat) end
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
    if group then group.keepUntil = 0 end
    local left = group and math.ceil((endOfGroup(group) - now) / 1000) or call('PTTL', key)
    -- Take the owner out of the guard, or after an eviction it would get its lock back unrevoked.
    if left > 0 then expire(key, '', int(left)) end
    call('HSET', key, 'revoked', '1')
    tellHolders()
  end
  return DONE
end

return forEachLock(revoke, function() return 0, mark, longestTTL end)
