-- admit.lua: give seats to those who wait for a shared lock, strictly in order.
--
-- They wait in the same line as writers. Their place there is "asked ttl 0 hears sent kind
-- weight capacity". A writer that unlocks reads only its start, and so wakes the first of them to a lock
-- of its own. That one's next request makes the lock a shared one, and admits those behind it.
--
-- Uses: call try format match unpack int now replicated closedToCaller ledger closedUntil lastFenceText takeFences
--   leaveLine channelOf handOver firstInLine PLACE_MS HELD parseShared seatsIn placeSeat dropSeat storeShared rebuildShared
-- Defines: fits grantSeat admit settle readShared

-- fits reports whether a caller may have a seat now. Each goes by its own capacity; a reader's is 0.
local function fits(lock, kind, weight, capacity)
  if lock.used == 0 then return true end
  return lock.kind == kind and not lock.revoked and (capacity == '0' or lock.used + weight <= tonumber(capacity))
end

local function grantSeat(lock, id, kind, weight, capacity, ms, ring)
  lock.since, lock.capacity = takeFences(0), capacity
  if lock.used == 0 then
    if lock.revoked then call('HDEL', lock.key, 'revoked') end
    lock.kind, lock.owner, lock.revoked = kind, kind .. '@' .. lastFenceText, nil
  end
  local seat = {id = id, weight = weight, fence = lock.since, state = HELD, tag = '-'}
  placeSeat(lock, seat, ms, ring)
  return seat
end

-- admit gives seats to those at the head of the line that fit, and returns whether there were any.
-- It then returns the first that is left, whether it would share, and the ms after which it may count as killed.
local function admit(lock, caller)
  local key, any = lock.key, false
  while ledger and closedUntil <= now and closedToCaller == '0' do
    local first, place, unheardFor = firstInLine(key, '', caller)
    local asked, ttl, sent, kind, weight, capacity = match(place or '', '^(%d+) (%d+) 0 %a+ (%d+) (%a+) (%d+) (%d+)')
    if not (kind and fits(lock, kind, tonumber(weight), capacity)) then return any, first, kind, unheardFor end
    leaveLine(key, first)
    -- As in handOver, a waiter that may be dead gets a short lease, which it must extend.
    local lease = math.min(tonumber(ttl), unheardFor or 9900)
    grantSeat(lock, first, kind, tonumber(weight), capacity, lease, not unheardFor and int(lease) or nil)
    any = true
    if sent == '0' or replicated == '1' or unheardFor then
      try('PUBLISH', channelOf(first), first)
    elseif first ~= caller then
      try('PUBLISH', channelOf(first), format('%s %s %d %d %s %s', first, sent, now - asked, lease, lastFenceText, lastFenceText))
    end
  end
  return any
end

-- settle follows every change. It admits those that fit, and stores the lock, or ends it if it has no seats.
local function settle(lock, caller)
  local _, _, shares = admit(lock, caller)
  -- If the seats expire instead of being released, the line must outlive them to keep its order.
  if lock.used > 0 then return storeShared(lock, shares and PLACE_MS or 0) end
  call('HDEL', lock.key, 'seats')
  handOver(lock.key, lock.since)
end

-- readShared returns the lock without its expired seats, if it is a shared one. If not, it
-- returns nil and the fields owner, count, since and revoked.
local function readShared(key, caller)
  local owner, count, since, revoked, text = unpack(try('HMGET', key, 'owner', 'count', 'since', 'revoked', 'seats'))
  local lock = parseShared(key, text, owner)
  if lock then
    lock.used, lock.since, lock.revoked = tonumber(count), tonumber(since), revoked
    if lock.soonest > now then return lock end
    for _, ring in ipairs(lock.rings) do
      for seat in seatsIn(key, ring) do
        if seat.expires > now then break end
        dropSeat(lock, seat)
      end
    end
  else
    lock = not owner and rebuildShared(key)
    if not lock then return nil, owner, count, since, revoked end
  end
  settle(lock, caller)
  return readShared(key, caller)
end

