-- ledger.lua: read the hash that outlives the locks, and find whether it is
-- closed. Its writes may fail, as they do when memory is full: a renewal or a
-- release must still go through.
--
-- Arguments
--   KEYS[1]   the ledger. While a Cluster slot migrates only one key can be
--             reached; the caller then repeats the lock's key here.
--   closures  from server.lua: '' or " opens evictions by"
--     opens          when the closure in the server's record ends, or 0
--     evictions, by  the server had evicted this many keys by that time
-- Results
--   the variables below, or as server.lua if the record has changed

local ledger = KEYS[1] ~= KEYS[2] and KEYS[1]
local mark -- the greatest token given out before this call
local grantRun, grantTerm -- the server's run and term at the latest grant; '-' if unknown
local closedUntil = 0 -- nothing is granted before then, whatever the record says
local closedByEviction = 0
local evictedAt -- a time by which the ledger was evicted, if it ever was

if ledger then
  local f = call('HMGET', ledger, 'mark', 'run', 'closed', 'ttl', 'ttl_before', 'ttl_until', 'evicted', 'stamp', 'term')
  if f[8] and f[8] ~= stamp and stamp ~= '-' then return {} end
  mark, grantRun, grantTerm, evictedAt = tonumber(f[1]) or 0, f[2], f[9], f[7] and tonumber(f[7])
  local current, previous, periodEnds = tonumber(f[4]) or 0, tonumber(f[5]) or 0, tonumber(f[6]) or 0
  local written, opens, evictions, evictionsBy = f[3] and tonumber(f[3]) or 0, 0, nil, nil
  if closures ~= '' then
    opens, evictions, evictionsBy = match(closures, '^ (%d+) (%d+) (%d+)')
    opens = tonumber(opens)
  end
  -- The caller has weighed the closure that it knows of, and may be exempt from it.
  if written > opens then closedUntil = written end

  if not (f[4] or evictedAt) and find(policy, '^allkeys') then
    local count = match(call('INFO', 'stats'), 'evicted_keys:(%d+)')
    if count ~= '0' then
      -- This ledger is new, or was evicted with the guards in it.
      evictedAt = count == evictions and tonumber(evictionsBy) or now
      pcallRedis('HSET', ledger, 'evicted', int(evictedAt))
    end
  end
  if evictedAt and evictedAt <= now then
    local reclaimed = evictedAt + 2000000 -- holders check their ledgers twice a second
    if reclaimed > now and reclaimed >= closedUntil then closedUntil, closedByEviction = reclaimed, 1 end
  end

  -- For the other slots of a Cluster, and for clients that read no record.
  if closedUntil > opens then opens = closedUntil end
  if opens > now then
    if opens > written then pcallRedis('HSET', ledger, 'closed', int(opens)) end
  elseif f[3] then
    pcallRedis('HDEL', ledger, 'closed') -- or a clock set back would close it again
  end

  -- The longest TTL lately in use is the greater of this period's and the last
  -- one's. A period lasts that long, so every live lease is renewed within it.
  local ttl = tonumber(callTTL)
  if ttl > 0 and now > periodEnds then
    previous, current = now < periodEnds + current * 1000 and current or 0, ttl
    periodEnds = now + math.max(previous, current) * 1000
    pcallRedis('HSET', ledger, 'ttl', int(current), 'ttl_before', int(previous), 'ttl_until', int(periodEnds))
  elseif ttl > current then
    current = ttl
    pcallRedis('HSET', ledger, 'ttl', int(ttl))
  end
  longest = current > previous and current or previous
end
