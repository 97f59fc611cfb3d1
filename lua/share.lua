-- share.lua: take, renew and release a seat in a shared lock. All of it is safe to repeat.
--
-- Arguments
--   ARGV[4]  "action kind weight capacity tag ttl sent hears". action names one of the functions here or in
--            borrow.lua. kind is 'reader' or 'semaphore', and a reader's capacity is 0. For tag, see
--            lib/seat_members.lua. For the others see acquire.lua: a ttl of 0 stays out of the line.
--            A renewal's ttl is the length of its leases
--
-- Uses: call format match DONE BUSY NOT_OWNER REVOKED refuseClosed now ledger mark raiseMark closedUntil guardOf
--   leaveLine joinLine wakeFirst forgotten restore contend HELD KEPT WITHDRAWN storeSeat placeSeat dropSeat seatOf
--   storeFirstSeat lastFenceText takeFences fits grantSeat admit settle readShared
-- Defines: action seatKind seatWeight seatTag findSeat takeSeat renewSeat releaseSeat leaveSeat

local action, seatKind, seatWeight, seatTag, findSeat, takeSeat, renewSeat, releaseSeat, leaveSeat

do
  local weight, capacity, ttl, sent, hears
  action, seatKind, weight, capacity, seatTag, ttl, sent, hears = match(ARGV[4], '^(%a+) (%a+) (%d+) (%d+) (%S+) (%d+) (%d+) (%a+)')
  local place = ttl == '0' and '' or format('%s 0 %s %s %s %s %s', ttl, hears, sent, seatKind, weight, capacity)
  seatWeight = tonumber(weight)

  local function newSeat(id, fence) return {id = id, weight = seatWeight, fence = fence, state = HELD, tag = '-'} end

  -- ownSeat returns the lock if it is a shared one, and the lease's seat if it has one. A plain
  -- lock of that lease's becomes a shared one: it was handed over, or its writer now only reads.
  local function ownSeat(key, id)
    local lock, holder, count, since, revoked = readShared(key, id)
    if lock then
      local seat, wasEvicted = seatOf(lock, id)
      if wasEvicted then settle(lock, id) end
      return lock, seat
    elseif holder ~= id or count == '0' then
      return nil, nil
    end
    call('HDEL', key, 'seq', 'spare', 'note', 'members', 'ticket', 'resumed')
    lock = {key = key, kind = seatKind, owner = seatKind .. '@' .. since, used = 0, since = tonumber(since), revoked = revoked, capacity = capacity, rings = {}}
    local seat, left = newSeat(id, lock.since), call('PTTL', key)
    placeSeat(lock, seat, left > 0 and left or 1000) -- restore leaves no expiry, and the caller is about to set one
    settle(lock, id)
    return lock, seat
  end

  -- findSeat is ownSeat, and also puts back a seat that Redis has forgotten, if nobody can have
  -- been admitted in its place. For last and survived, see lib/restore.lua. It lasts for ms then.
  findSeat = function(key, id, last, survived, ms)
    local lock, seat = ownSeat(key, id)
    if seat or not last then return lock, seat end
    if not (lock and lock.kind == seatKind) then
      if restore(key, id, last, survived) then return ownSeat(key, id) end
      return lock, nil
    end
    local replaced, emptied = forgotten(survived)
    if not (ledger and (replaced or emptied)) then return lock, nil end
    seat = newSeat(id, tonumber(last))
    -- Without this, a late request of a writer that came before this lease would pass for a newer holder's.
    lock.since = math.max(lock.since, seat.fence)
    call('HDEL', key, 'seat:' .. id) -- a script that has deleted something may go on when memory is full
    leaveLine(key, id) -- or it would be given a second seat
    if seat.fence > mark then raiseMark(seat.fence) end
    placeSeat(lock, seat, ms)
    settle(lock, id)
    return lock, seat
  end

  -- A seat's expiry never comes sooner: it may cover a minimum hold, or a borrower.
  local function extend(lock, seat, expiry, ring)
    local moves = seat.expires < now + expiry * 1000
    if moves then placeSeat(lock, seat, tonumber(expiry), ring) end
    settle(lock, seat.id)
    if not moves then storeSeat(lock, seat) end -- the ledger may have been evicted with its copy
  end

  -- takeSeat has the arguments and results of acquire.lua.
  takeSeat = function(key, id, expiry)
    if closedUntil > now then return refuseClosed() end
    if call('EXISTS', key) == 0 and not guardOf(key) then
      takeFences(0)
      storeFirstSeat(key, id, seatKind, weight, capacity, lastFenceText, expiry)
      return DONE
    end
    local lock, seat = ownSeat(key, id)
    if not lock then
      local left = call('PTTL', key)
      if left ~= -2 then return contend(key, id, expiry, place, left) or takeSeat(key, id, expiry) end
      local guardOwner, guardLeft = guardOf(key)
      if guardOwner and guardOwner ~= id then return {BUSY, guardLeft, -1} end
      lock = {key = key, used = 0, rings = {}}
    end

    if seat and seat.state == HELD and not lock.revoked then -- the reply was lost, or it has been admitted
      extend(lock, seat, expiry, expiry)
      return {DONE, seat.fence, seat.fence}
    end
    -- Those in line may fit by now, because a waiter before them has died, or the server has opened.
    local admitted, first, _, unheardFor
    if lock.used > 0 then admitted, first, _, unheardFor = admit(lock, id) end
    if admitted then
      settle(lock, id)
      return takeSeat(key, id, expiry)
    elseif not seat and (first or id) == id and fits(lock, seatKind, seatWeight, capacity) then
      seat = grantSeat(lock, id, seatKind, seatWeight, capacity, tonumber(expiry), expiry)
      if first then leaveLine(key, id) end
      settle(lock, id)
      return {DONE, seat.fence, seat.fence}
    elseif place ~= '' and not seat then
      joinLine(key, '', id, place)
      if (first or id) == id then settle(lock, id) end -- which keeps the key for as long as the line needs it
    end
    local left = math.ceil((lock.soonest - now) / 1000)
    return {BUSY, math.min(left, unheardFor or left), math.floor(math.abs(now - lock.since) / 1000)}
  end

  -- renewSeat has the arguments and results of reenter.lua. Nested locks are not counted.
  renewSeat = function(key, hold, expiry)
    local last, survived, id, note = match(hold, '^%d+ %d+ %d+ (%d+) (%d) ([^\n]*)\n?(.*)')
    local lock, seat = findSeat(key, id, last, survived == '1', tonumber(expiry))
    if not seat or seat.state == KEPT then return NOT_OWNER end
    if seat.state == WITHDRAWN or lock.revoked then return REVOKED end
    extend(lock, seat, expiry, expiry == ttl and ttl or nil) -- or else it is the rest of a minimum hold
    if note ~= '' then call('HSET', key, 'note:' .. id, note) end
    return DONE
  end

  -- releaseSeat has the arguments and results of release.lua.
  releaseSeat = function(key, id, keep, last)
    local lock, seat = findSeat(key, id, last == '' and '0' or last, last ~= '', 1000)
    -- A late copy of an acquire may have put even a lease with a seat in the line.
    leaveLine(key, id)
    local revoked = seat and (seat.state == WITHDRAWN or lock.revoked)
    if not seat or seat.state == KEPT then
      if lock then settle(lock) end
      return seat and DONE or NOT_OWNER
    elseif keep == '0' or revoked then
      dropSeat(lock, seat)
    else
      seat.state = KEPT
      placeSeat(lock, seat, tonumber(keep))
    end
    settle(lock)
    -- The first waiter must learn when to ask again, as nobody will be there to wake it.
    if seat.state == KEPT then wakeFirst(key, '') end
    return revoked and REVOKED or DONE
  end

  -- leaveSeat is releaseSeat with the argument "last owner". A last of 0 is none.
  leaveSeat = function(key, argument, keep)
    local last, id = match(argument, '^(%d+) (.*)')
    return releaseSeat(key, id, keep, last == '0' and '' or last)
  end
end

