-- seats.lua: add, move and remove the seats of a shared lock; seat.lua has the format.
-- Whoever changes seats must end with settle, from admit.lua.
--
-- Where the hash can be evicted, the ledger has a copy of each seat. The lock's guard then has
-- "owner count since" in place of an owner id, and after that "id weight expires" of each placeholder.
-- After an eviction one placeholder takes the weight of all seats that the lock had, under
-- the lock's former owner. Each lease takes its own part back when it is next heard of, and
-- what is left, because its lease has crashed, expires.
--
-- Uses: call find format match unpack int now ledger guarded guardOf expire leaveLine HELD sharedKind parseSeat seatsIn
-- Defines: storeSeat placeSeat dropMembers dropSeat seatOf storeShared storeFirstSeat rebuildShared

local storeSeat, placeSeat, dropMembers, dropSeat, seatOf, storeShared, storeFirstSeat, rebuildShared

do
  local PLACEHOLDERS = 'evicted'

  local function expiryOf(text) return tonumber(match(text, '^%d+')) end

  -- Further fields and values may follow, to be written with the same command.
  storeSeat = function(lock, seat, ...)
    local text = format('%d %d %d %s %s %s', seat.expires, seat.weight, seat.fence, seat.state, seat.tag, lock.owner)
    call('HSET', lock.key, 'seat:' .. seat.id, text, ...)
    if guarded and not sharedKind(seat.id) then call('HSET', ledger, 'seat:' .. seat.id, text) end
  end

  -- placeSeat stores a seat that expires in ms. Without a ring, ms is what happens to be left of
  -- something, and the seat goes with others that have about as long.
  placeSeat = function(lock, seat, ms, ring)
    local key, field = lock.key, 'seat:' .. seat.id
    if seat.expires then leaveLine(key, field) else lock.used = lock.used + seat.weight end
    seat.expires, ring = now + ms * 1000, ring or '~' .. int(4 * math.log(math.max(1, ms)) / math.log(2))
    local ends = 'ring:' .. ring
    local before, after = call('HGET', key, 'prev:' .. ends) or ends, ends
    for steps = 0, 64 do
      if before == ends then break end
      local text, earlier = unpack(call('HMGET', key, before, 'prev:' .. before))
      if expiryOf(text) <= seat.expires then break end
      -- Rather than search a long ring, keep it in order by letting this seat last a little longer.
      if steps == 64 then seat.expires = expiryOf(text) else after, before = before, earlier end
    end
    storeSeat(lock, seat, 'next:' .. before, field, 'prev:' .. field, before, 'next:' .. field, after, 'prev:' .. after, field)
    for _, known in ipairs(lock.rings) do
      if known == ring then return end
    end
    lock.rings[#lock.rings + 1] = ring
  end

  -- dropMembers deletes a seat's list of borrowers, and the lines of its loans except those that are
  -- in the text `kept`. The hash of a busy semaphore never expires, and a waiter that was killed would stay in it.
  dropMembers = function(key, tag, kept)
    local field = 'members:' .. tag
    for secret in string.gmatch(call('HGET', key, field) or '', '[RP](' .. tag .. '%w+)') do
      local waiter = not find(kept, secret, 1, true) and call('HGET', key, 'next:#' .. secret)
      while waiter do
        leaveLine(key, waiter)
        waiter = call('HGET', key, 'next:#' .. secret)
      end
    end
    call('HDEL', key, field)
    if ledger then call('HDEL', ledger, field) end
  end

  dropSeat = function(lock, seat)
    local field = 'seat:' .. seat.id
    leaveLine(lock.key, field)
    call('HDEL', lock.key, field, 'note:' .. seat.id)
    if seat.tag ~= '-' then dropMembers(lock.key, seat.tag, '') end
    if guarded then call('HDEL', ledger, field) end
    lock.used = lock.used - seat.weight
  end

  -- seatOf returns the seat of the lease with this owner id, and true if it had to be put back.
  seatOf = function(lock, id)
    local seat = parseSeat(id, call('HGET', lock.key, 'seat:' .. id))
    if seat or not guarded then return seat end
    seat = parseSeat(id, call('HGET', ledger, 'seat:' .. id))
    local placeholder = seat and seat.expires > now and parseSeat(seat.owner, call('HGET', lock.key, 'seat:' .. seat.owner))
    if not placeholder or placeholder.weight < seat.weight then return end
    if placeholder.state ~= HELD then seat.state = placeholder.state end
    if placeholder.weight == seat.weight then
      dropSeat(lock, placeholder)
    else
      placeholder.weight, lock.used = placeholder.weight - seat.weight, lock.used - seat.weight
      storeSeat(lock, placeholder)
    end
    local left = math.ceil((seat.expires - now) / 1000)
    seat.expires = nil
    placeSeat(lock, seat, left)
    return seat, true
  end

  -- storeShared writes a lock that has seats. Its key outlives the last of them by spare ms.
  storeShared = function(lock, spare)
    local key, rings, latest, used, since = lock.key, {}, 0, int(lock.used), int(lock.since)
    local guard = lock.owner .. ' ' .. used .. ' ' .. since
    lock.soonest = nil
    for _, ring in ipairs(lock.rings) do
      local first, last = unpack(call('HMGET', key, 'next:ring:' .. ring, 'prev:ring:' .. ring))
      if first then
        first, last = unpack(call('HMGET', key, first, last))
        rings[#rings + 1], latest = ring, math.max(latest, expiryOf(last))
        lock.soonest = math.min(expiryOf(first), lock.soonest or latest)
      end
      if ring == PLACEHOLDERS then
        for seat in seatsIn(key, ring) do guard = format('%s %s %d %d', guard, seat.id, seat.weight, seat.expires) end
      end
    end
    lock.rings = rings
    local ms = math.max(1, math.ceil((latest - now) / 1000))
    -- Not the guard, though, whose expiry a placeholder takes.
    expire(key, lock.revoked and '' or guard, int(guarded and ms or ms + spare))
    if guarded and spare > 0 then call('PEXPIRE', key, int(ms + spare)) end
    call('HSET', key, 'owner', lock.owner, 'count', used, 'fence', since, 'since', since,
      'seats', format('%s %s %d %s', lock.owner, lock.capacity, lock.soonest, table.concat(rings, ' ')))
  end

  -- storeFirstSeat writes, at a free key, what placeSeat and storeShared would, in a fraction of
  -- the time. Its arguments are text. The seats of one call are all alike, but for their ids.
  local alike
  storeFirstSeat = function(key, id, kind, weight, capacity, fence, ms)
    if not alike then
      local owner, expires = kind .. '@' .. fence, int(now + ms * 1000)
      alike = {owner = owner, seat = format('%s %s %s %s - %s', expires, weight, fence, HELD, owner),
        seats = format('%s %s %s %s', owner, capacity, expires, ms), guard = format('%s %s %s', owner, weight, fence)}
    end
    local field, ends = 'seat:' .. id, 'ring:' .. ms
    call('HSET', key, 'owner', alike.owner, 'count', weight, 'fence', fence, 'since', fence, 'seats', alike.seats,
      field, alike.seat, 'next:' .. ends, field, 'prev:' .. field, ends, 'next:' .. field, ends, 'prev:' .. ends, field)
    expire(key, alike.guard, ms)
    if guarded then call('HSET', ledger, field, alike.seat) end
  end

  -- rebuildShared returns a shared lock that has been evicted, with placeholders for seats.
  rebuildShared = function(key)
    local guard, left = guardOf(key)
    local former, number, used, since, older = match(guard or '', '^(%a+@(%d+)) (%d+) (%d+)(.*)')
    if not former or call('EXISTS', key) == 1 then return end
    call('DEL', key) -- a script that has deleted something may go on when memory is full
    local kind = sharedKind(former)
    local lock = {key = key, kind = kind, owner = format('%s@%d', kind, math.max(now, number + 1)), used = 0, since = tonumber(since), capacity = '0', rings = {}}
    local function hold(id, weight, ms)
      if weight > 0 and ms > 0 then placeSeat(lock, {id = id, weight = weight, fence = 0, state = HELD, tag = '-'}, ms, PLACEHOLDERS) end
    end
    used = tonumber(used)
    for id, weight, expires in string.gmatch(older, '(%S+) (%d+) (%d+)') do
      used = used - tonumber(weight)
      hold(id, tonumber(weight), math.ceil((tonumber(expires) - now) / 1000))
    end
    hold(former, used, left)
    return lock
  end
end

