-- seat_members.lua: members.lua for a seat in a shared lock. The seat stands for the lock, and
-- lasts as long as any lease that has entered it. It counts once, however many those are.
--
-- A borrower knows only its ticket's secret, so the list of members is in the field
-- members:TAG, where TAG is the part that all secrets of one seat have in common.
--
-- Uses: call try match int now ledger guarded parseGroup formatGroup endOfGroup HELD KEPT WITHDRAWN placeSeat dropMembers settle
--   seatKind seatWeight seatTag findSeat renewSeat releaseSeat
-- Defines: readGroup writeGroup releaseGroup renewOwner restoreOwner releaseOwner takeExpiry storeTicket

local function readGroup(key, owner)
  local text = try('HGET', key, 'members:' .. seatTag)
  if type(text) ~= 'string' then text = guarded and match(call('HGET', ledger, 'members:' .. seatTag) or '', '^%d+ (.*)') or '' end
  owner = owner or match(text, '^%d %d+ %d+ %d+ ([^\n]*)')
  if not owner then return end
  local lock, seat = findSeat(key, owner)
  if not seat or lock.kind ~= seatKind then return end
  local group = parseGroup(text, owner, now)
  if group then group.admitsAll, group.admitsNone = seatKind == 'reader', seat.weight < seatWeight end
  return group, owner, seat.state == KEPT and '0' or '1', seat.state == WITHDRAWN or lock.revoked
end

local function writeGroup(key, group)
  local lock, seat = findSeat(key, group.owner)
  local ends, text = endOfGroup(group), formatGroup(group)
  -- A borrower of fewer permits may have been the first to put the seat back after a restart.
  local weight = math.max(seat.weight, seatWeight)
  lock.used, seat.weight, seat.tag = lock.used + weight - seat.weight, weight, seatTag
  placeSeat(lock, seat, math.ceil((ends - now) / 1000))
  dropMembers(key, seatTag, text)
  call('HSET', key, 'members:' .. seatTag, text)
  if guarded then call('HSET', ledger, 'members:' .. seatTag, int(ends) .. ' ' .. text) end
  settle(lock)
end

local renewOwner, releaseOwner = renewSeat, releaseSeat

local function releaseGroup(key, owner, keep)
  dropMembers(key, seatTag, '')
  return releaseSeat(key, owner, keep, '')
end

local function restoreOwner(key, owner, last, survived)
  local _, seat = findSeat(key, owner, last, survived, 1000)
  return seat
end

local function takeExpiry(key, owner)
  local lock, seat = findSeat(key, owner)
  local left = math.ceil((seat.expires - now) / 1000)
  if seat.state == KEPT then
    seat.state = HELD
    placeSeat(lock, seat, left)
    settle(lock)
  end
  return left
end

local function storeTicket() end -- a seat cannot be detached

