-- ledger.lua: the hash that outlives the locks. It gives out fencing tokens,
-- and remembers what a restart or an eviction would make Redis forget.
--
-- Arguments
--   KEYS[1]  the ledger. While a Cluster slot migrates only one key can be
--            reached; the caller then repeats the lock's key here.
-- Results
--   openLedger sets the variables below. It comes before an operation's first
--   write, so an operation that it stops has changed nothing.

local ledger = KEYS[1] ~= KEYS[2] and KEYS[1]
local guarded = ledger and policy ~= ''

local now -- the server's clock, in microseconds like every time stored
local replicated
local run, grantRun -- this run of the server, and that of the latest grant; '-' if unknown
local mark -- the greatest token given out before this call
local first, top -- the least and the greatest token given out by this call
local closedUntil, longest = 0, 0
local evictedAt -- when the ledger was last found evicted

-- The longest TTL lately in use is the greater of this period's and the last
-- one's. A period lasts that long, so every live lease is renewed within it.
local function noteTTL(ttl, current, previous, periodEnds)
  if now > periodEnds then
    previous, current = now < periodEnds + current * 1000 and current or 0, ttl
    local ends = now + math.max(previous, current) * 1000
    pcallRedis('HSET', ledger, 'ttl', int(current), 'ttl_before', int(previous), 'ttl_until', int(ends))
  elseif ttl > current then
    current = ttl
    pcallRedis('HSET', ledger, 'ttl', int(ttl))
  end
  longest = current > previous and current or previous
end

-- Only a crashed holder leaves its guard behind. Sampling keeps those few.
local function sweepGuards()
  local sample = call('HRANDFIELD', ledger, '10', 'WITHVALUES')
  for i = 1, #sample, 2 do
    local expires = match(sample[i + 1], '^(%d+) ')
    if expires and tonumber(expires) < now then call('HDEL', ledger, sample[i]) end
  end
end

local function openLedger()
  if now then return end
  local history, hasReplica, recheck, runID, uptime, ttl, heardOf, closeFor =
    match(ARGV[2], '^(%S+) (%d) (%d) (%S+) (%d+) (%d+) (%d+) (%d+)')
  replicated, run = hasReplica == '1', runID
  checkServer(history, replicated, recheck == '1')
  local f = ledger and call('HMGET', ledger, 'mark', 'run', 'closed', 'ttl', 'ttl_before', 'ttl_until', 'evicted')
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
  if not f then return end

  mark, grantRun, closedUntil, evictedAt = tonumber(f[1]) or 0, f[2], tonumber(f[3]) or 0, tonumber(f[7])
  local current, previous = tonumber(f[4]) or 0, tonumber(f[5]) or 0
  if guarded then sweepGuards() end

  local opens = closeFor == '0' and 0 or now + closeFor * 1000
  if grantRun and grantRun ~= run and grantRun ~= '-' and run ~= '-' and mark < now - uptime * 1000 then
    -- Loaded from a snapshot, which lacks the locks granted after it.
    opens = math.max(opens, now + (math.max(current, previous) - uptime) * 1000)
  elseif not (f[4] or evictedAt) and find(policy, '^allkeys')
      and not find(call('INFO', 'stats'), 'evicted_keys:0\r', 1, true) then
    -- The ledger itself may have been evicted, and the guards with it.
    opens, evictedAt = math.max(opens, now + heardOf * 1000), now
    pcallRedis('HSET', ledger, 'evicted', int(now))
  end
  if opens > now and opens > closedUntil then
    closedUntil = opens
    pcallRedis('HSET', ledger, 'closed', int(opens))
  elseif closedUntil <= now then
    if f[3] then call('HDEL', ledger, 'closed') end -- or a clock set back would close it again
    noteTTL(tonumber(ttl), current, previous, tonumber(f[6]) or 0)
  end
end

-- A grant gets the microseconds since the grant before it as its tokens, so
-- that a process can hand the lock on without asking for more. None is ahead
-- of the clock, which covers a lost mark, and all are under the new mark,
-- which covers a clock set back. Tokens only order the holders of one lock,
-- so the grants of one call can share them. After 0 there is just one token.
local MAX_TOKENS = 4096
local topText
local function tokensAfter(previous)
  if not top then
    local last = now > mark and now or mark + 1
    topText = int(last)
    if grantRun == run then
      call('HSET', ledger, 'mark', topText)
    else
      call('HSET', ledger, 'mark', topText, 'run', run)
    end
    top, grantRun = last, run
  end
  if previous == 0 or previous >= top then return top end
  return previous < top - MAX_TOKENS and top - MAX_TOKENS or previous + 1
end

-- On a server that may evict, each lease has a guard in the ledger, which has
-- no expiry and so outlasts the lock's hash. A guard with the owner '' keeps
-- everybody out.
local function expire(key, owner, ms)
  call('PEXPIRE', key, ms)
  if guarded then call('HSET', ledger, 'guard:' .. key, int(now + ms * 1000) .. ' ' .. owner) end
end

local function remove(key)
  call('DEL', key)
  -- A client that cannot read INFO keeps guards even where others do not.
  if ledger then call('HDEL', ledger, 'guard:' .. key) end
end

-- guardOf returns the owner of an evicted lock and the ms left of its lease.
local function guardOf(key)
  local expires, owner = match(guarded and call('HGET', ledger, 'guard:' .. key) or '', '^(%d+) (.*)')
  if expires and tonumber(expires) >= now then return owner, math.ceil((expires - now) / 1000) end
end
