-- queue.lua: the line of waiting processes, kept in the lock's own hash.
--
-- It is a doubly linked ring, so that joining, leaving and being served cost
-- the same however long it is. For each waiter's owner id W:
--   next:W, prev:W  its neighbours; the id '' is both ends of the line. Those who
--                   wait for a loan have a line of their own, whose ends start with '#'
--   wait:W          "asked ttl sent ...": when its latest request ran, and that
--                   request's detail (see acquire.lua)
-- Results
--   handOver publishes "W" or "W sent waited lease first last" on the waiter's
--   channel. The long form is a grant: the lease of `lease` ms began `waited`
--   microseconds or more after `sent`, with the fencing tokens first to last.
--
-- Uses: call try format match unpack int PLACE_MS now lacksPubSub replicated closedToCaller
--   ledger closedUntil expire remove lastFenceText takeFences
-- Defines: leaveLine liveAfter joinLine channelOf wakeFirst handOver spareLine

-- leaveLine does nothing if the waiter has no place, or the key is not a lock's.
local function leaveLine(key, waiter)
  local before, after = unpack(try('HMGET', key, 'prev:' .. waiter, 'next:' .. waiter))
  if not before then return end
  call('HDEL', key, 'prev:' .. waiter, 'next:' .. waiter, 'wait:' .. waiter)
  if before == after then -- both are the line's end
    call('HDEL', key, 'prev:' .. before, 'next:' .. before)
  else
    call('HSET', key, 'next:' .. before, after, 'prev:' .. after, before)
  end
end

-- liveAfter returns the first live waiter behind `start`, and its place. It
-- drops the lapsed places before that one, and gives up after limit of them.
local function liveAfter(key, line, start, limit)
  for _ = 0, limit do
    local waiter = call('HGET', key, 'next:' .. start)
    if not waiter or waiter == line then return end
    local place = call('HGET', key, 'wait:' .. waiter)
    local asked, ttl, sent = match(place, '^(%d+) (%d+) (%d+)')
    if now - asked < PLACE_MS * 1000 then return waiter, tonumber(asked), tonumber(ttl), sent, place end
    leaveLine(key, waiter)
  end
end

local function joinLine(key, line, waiter, detail)
  if call('HSET', key, 'wait:' .. waiter, int(now) .. ' ' .. detail) == 1 then
    local tail = call('HGET', key, 'prev:' .. line) or line
    call('HSET', key, 'next:' .. tail, waiter, 'prev:' .. waiter, tail, 'next:' .. waiter, line, 'prev:' .. line, waiter)
  else
    -- Each waiter looks at those just behind it, so dead ones do not pile up during a long hold.
    liveAfter(key, line, waiter, 4)
  end
  liveAfter(key, line, line, 4)
end

-- An owner id is its client's id, a colon and a number. Publishing there may be
-- refused; waiters then poll.
local function channelOf(waiter)
  return match(ledger, '^(.*)remutex%-ledger:') .. 'wake:' .. match(waiter, '^(.*):')
end

local function wakeFirst(key, line)
  local first = ledger and liveAfter(key, line, line, 100)
  if first then try('PUBLISH', channelOf(first), first) end
end

-- handOver ends the hold whose greatest fencing token is since. The lock goes to
-- the first live waiter, or else becomes free.
local function handOver(key, since)
  local waiter, asked, ttl, sent
  if ledger and closedUntil <= now and closedToCaller == '0' then waiter, asked, ttl, sent = liveAfter(key, '', '', 100) end
  if not waiter then return remove(key) end

  leaveLine(key, waiter)
  -- A waiter that does not listen was killed, or else polls or is about to subscribe: it gets
  -- 0.9 s. One that listens may be frozen, and gets 9.9 s, which is enough for a live one to
  -- get through a stall of 6 s. The line expires with the hash, so many cost one such delay.
  local channel = channelOf(waiter)
  local unheard = lacksPubSub == '0' and try('PUBSUB', 'NUMSUB', channel)[2] == 0
  local fence, lease = int(takeFences(tonumber(since))), int(math.min(ttl, unheard and 900 or 9900))
  call('HDEL', key, 'seq', 'revoked', 'spare', 'note', 'members', 'ticket', 'resumed')
  call('HSET', key, 'owner', waiter, 'count', '1', 'fence', fence, 'since', lastFenceText)
  expire(key, waiter, lease)
  if sent == '0' or replicated == '1' or unheard then
    -- The waiter must confirm this with its own write, which replicas can acknowledge.
    try('PUBLISH', channel, waiter)
  else
    try('PUBLISH', channel, format('%s %s %d %s %s %s', waiter, sent, now - asked, lease, fence, lastFenceText))
  end
end

-- During a minimum hold the count is 0 and the expiry says when the lock opens.
-- spareLine lets the hash outlive that moment, so that the line keeps its order.
local function spareLine(key, left)
  call('PEXPIRE', key, int(left + PLACE_MS))
  call('HSET', key, 'spare', int(PLACE_MS))
end

