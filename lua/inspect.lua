-- inspect.lua: describe a lock, and change nothing.
--
-- Arguments
--   ARGV[2]  starts with 1 if scripts may not use TIME
-- Results
--   NOT_OWNER  the lock is free
--   {NOT_A_LOCK}
--   {DONE, owner, count, fence, since, left, waiters, revoked, note, borrowers, detached, kind, capacity, seats}
--        since in microseconds, left in ms, waiters counted up to 1,000, borrowers
--        as far as they have entered through Redis. The last three are only for a shared
--        lock. seats has up to 1,000 of {owner, weight, fence, left, state, note}
--
-- Uses: call try match unpack PLACE_MS readClock NOT_OWNER DONE NOT_A_LOCK forEachLock parseGroup
--   WITHDRAWN sharedKind parseShared parseSeat seatsIn

local lacksTime = string.sub(ARGV[2], 1, 1) == '1'

-- liveSeats returns those of a shared lock, the weight of those that have expired, and the ms left of the last.
local function liveSeats(lock)
  local key, now, seats, expired, latest = lock.key, readClock(lacksTime), {}, 0, 0
  for _, ring in ipairs(lock.rings) do
    local last = call('HGET', key, 'prev:ring:' .. ring)
    latest = math.max(latest, parseSeat(last, call('HGET', key, last)).expires)
    for seat in seatsIn(key, ring) do
      if seat.expires <= now then
        expired = expired + seat.weight
      elseif #seats == 1000 then
        break
      elseif not sharedKind(seat.id) then -- which is a placeholder, not a lease
        local note = call('HGET', key, 'note:' .. seat.id) or ''
        seats[#seats + 1] = {seat.id, seat.weight, seat.fence, math.ceil((seat.expires - now) / 1000), seat.state, note}
      end
    end
  end
  return seats, expired, math.ceil((latest - now) / 1000)
end

local function inspect(key)
  local left = call('PTTL', key)
  if left == -2 then return NOT_OWNER end
  local owner, count, fence, since, revoked, spare, waiter, note, members, ticket, shared =
    unpack(try('HMGET', key, 'owner', 'count', 'fence', 'since', 'revoked', 'spare', 'next:', 'note', 'members', 'ticket', 'seats'))
  count, fence, since = tonumber(count or ''), tonumber(fence or ''), tonumber(since or '')
  if not (owner and count and fence and since) then return {NOT_A_LOCK} end
  left = left - (spare or 0)
  local seats, expired
  shared = parseShared(key, shared, owner)
  if shared then
    seats, expired, left = liveSeats(shared)
    count = count - expired
    if #seats > 0 and not revoked then
      revoked = true
      for _, seat in ipairs(seats) do revoked = revoked and seat[5] == WITHDRAWN end
    end
  end
  if count == 0 and left <= 0 then return NOT_OWNER end

  local waiters = 0
  if waiter then
    local lapsed = readClock(lacksTime) - PLACE_MS * 1000
    for _ = 1, 1000 do
      local place, after = unpack(call('HMGET', key, 'wait:' .. waiter, 'next:' .. waiter))
      if tonumber(match(place, '^%d+')) > lapsed then waiters = waiters + 1 end
      if after == '' then break end
      waiter = after
    end
  end
  local noteOwner, text = match(note or '', '^([^\n]*)\n(.*)')
  local group, borrowers = members and parseGroup(members, owner, readClock(lacksTime)), 0
  for _, member in ipairs(group or {}) do
    if member.owner ~= owner then borrowers = borrowers + 1 end
  end
  local detached = match(ticket or '', '^%S+ %d+ (.*)') == owner
  return {DONE, owner, count, fence, since, left, waiters, revoked and 1 or 0, noteOwner == owner and text or '', borrowers,
    detached and 1 or 0, shared and shared.kind or '', shared and tonumber(shared.capacity) or 0, seats or {}}
end

return forEachLock(inspect, function() return 0, 0, 0 end)
