-- ledger.lua: read the hash that outlives the locks, and decide whether Redis may
-- have forgotten some. Its writes may fail, as they do when memory is full: a
-- renewal or a release must still go through.
--
-- Arguments
--   KEYS[1]  the ledger. While a Cluster slot migrates only one key can be
--            reached; the caller then repeats the lock's key here.
-- Results
--   the variables below

local ledger = KEYS[1] ~= KEYS[2] and KEYS[1]
local mark -- the greatest token given out before this call
local grantRun -- the server's run at the latest grant; '-' if unknown
local closedUntil = 0 -- nothing is granted before then
local evictedAt -- when the ledger was last found evicted

if ledger then
  local f = call('HMGET', ledger, 'mark', 'run', 'closed', 'ttl', 'ttl_before', 'ttl_until', 'evicted')
  mark, grantRun, closedUntil, evictedAt = tonumber(f[1]) or 0, f[2], tonumber(f[3]) or 0, tonumber(f[7])
  local current, previous, periodEnds = tonumber(f[4]) or 0, tonumber(f[5]) or 0, tonumber(f[6]) or 0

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
    if f[3] then pcallRedis('HDEL', ledger, 'closed') end -- or a clock set back would close it again

    -- The longest TTL lately in use is the greater of this period's and the last
    -- one's. A period lasts that long, so every live lease is renewed within it.
    local ttl = tonumber(callTTL)
    if now > periodEnds then
      previous, current = now < periodEnds + current * 1000 and current or 0, ttl
      periodEnds = now + math.max(previous, current) * 1000
      pcallRedis('HSET', ledger, 'ttl', int(current), 'ttl_before', int(previous), 'ttl_until', int(periodEnds))
    elseif ttl > current then
      current = ttl
      pcallRedis('HSET', ledger, 'ttl', int(ttl))
    end
    longest = current > previous and current or previous
  end
end
