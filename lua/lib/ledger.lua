-- ledger.lua: read the hash that outlives the locks, and find out whether it is
-- closed, which means that no lock may be granted yet. Its writes may fail, as they
-- do when memory is full: a renewal or a release must still go through.
--
-- Arguments
--   KEYS[1]      the ledger. While a Cluster slot migrates only one key can be
--                reached; the caller then repeats the lock's key here.
--   closure      what the server's record says: '-' if nothing, or "opens,weighed,forgotAt"
--     opens      when its closure ends, or 0
--     weighed    the latest end that it has had, or 0 once that has passed
--     forgotAt   when the server lost its locks, if the TTLs in this ledger may prolong the closure; or 0
--   losses       '' unless this ledger could be lost, or be replaced by an older
--                copy, with nothing in INFO to show it. Then
--                " asked lostBy seen forAll forCaller grace"
--     asked, lostBy  a ledger that was missing at the time `asked` was lost by
--                the time lostBy, or is merely new if that is 0
--     seen       the greatest mark that the caller has seen in it, or 0
--     forAll, forCaller  ms for which it is closed if it has lost that mark
--     grace      ms that replace the caller's waits, or '-'
-- Results
--   The script ends here with {0} if the caller must find out lostBy, and with an
--   empty list if the server's record has changed.
--
-- Uses: call try match unpack int now run primaryID stamp callTTL closure losses
-- Defines: ledger mark marksExtensions grantRun grantPrimaryID closedUntil closedBecause
--   lostAt longestTTL raiseMark

local ledger = KEYS[1] ~= KEYS[2] and KEYS[1]
local mark = 0 -- no fencing token above it has been given out
local marksExtensions -- whether this call must raise the mark if it extends a lock; see guard.lua
local grantRun, grantPrimaryID -- the server's at the latest grant; '-' if that client did not know them
local closedUntil = 0 -- nothing is granted before then, whatever the record says
local closedBecause = 0 -- 1: the ledger went missing; 2: it has lost grants; 3: a restart; 0: another client closed it
local lostAt -- a time by which the ledger lost what it knew, if it ever did
local longestTTL = 0 -- that has lately been in use, in ms

if ledger then
  local storedStamp, closed, forgot, ttl, ttlBefore, ttlUntil
  mark, grantRun, grantPrimaryID, lostAt, storedStamp, closed, forgot, ttl, ttlBefore, ttlUntil =
    unpack(call('HMGET', ledger, 'mark', 'run', 'term', 'evicted', 'stamp', 'closed', 'forgot', 'ttl', 'ttl_before', 'ttl_until'))
  if storedStamp and storedStamp ~= stamp and stamp ~= '-' then return {} end
  mark, lostAt = tonumber(mark) or 0, lostAt and tonumber(lostAt)

  -- Has the ledger itself been lost?
  local asked, lostBy, seen, forAll, forCaller, grace
  if losses ~= '' then
    asked, lostBy, seen, forAll, forCaller, grace = match(losses, '^ (%d+) (%d+) (%d+) (%d+) (%d+) (.*)')
    seen, marksExtensions = tonumber(seen), forAll ~= '0'
    if mark < seen then
      -- A mark only rises, so Redis has forgotten grants, and has made none since.
      -- Without `run`, holders may put their locks back (see restore.lua).
      if grantRun or not lostAt or lostAt < seen then lostAt = now end
      mark, forgot, grantRun, grantPrimaryID = math.max(now, seen), forAll, false, false
      call('HDEL', ledger, 'run', 'term')
      call('HSET', ledger, 'mark', int(mark), 'evicted', int(lostAt), 'forgot', forgot)
    elseif not (ttl or lostAt) then
      -- This ledger is new, or was lost with the guards in it. `missing` shows that
      -- it has not been made, and lost once more, since the caller asked the server.
      local missing = tonumber(call('HGET', ledger, 'missing') or '')
      if not missing or missing > now then
        call('HDEL', ledger, 'missing') -- a script that has deleted something may go on when memory is full
        call('HSET', ledger, 'missing', int(now))
        return {0}
      end
      if missing > tonumber(asked) then return {0} end
      call('HDEL', ledger, 'missing')
      if lostBy == '0' then
        call('HSET', ledger, 'ttl', '0')
      else
        lostAt = math.min(missing, tonumber(lostBy))
        call('HSET', ledger, 'evicted', int(lostAt))
      end
    end
  end

  -- Is it closed?
  local written, opens, weighed, forgotAt = closed and tonumber(closed) or 0, 0, 0, 0
  if closure ~= '-' then
    opens, weighed, forgotAt = match(closure, '(%d+),(%d+),(%d+)')
    opens, weighed, forgotAt = tonumber(opens), tonumber(weighed), tonumber(forgotAt)
  end
  if lostAt and lostAt <= now then
    local wait = tonumber(forgot or '2000') -- holders check their ledgers twice a second
    opens = math.max(opens, lostAt + wait * 1000)
    if forgot and forCaller then wait = math.max(wait, tonumber(forCaller)) end
    local ends = lostAt + (grace and grace ~= '-' and tonumber(grace) or wait) * 1000
    if ends > now then closedUntil, closedBecause = ends, forgot and 2 or 1 end
  end
  -- The caller has weighed the closures that it knows of, and its options may exempt it from them.
  if written > opens and written > closedUntil and written > weighed then closedUntil, closedBecause = written, 0 end
  -- Write the closure down for the other slots of a Cluster, and for clients that read no record.
  if opens > now and opens > written then
    try('HSET', ledger, 'closed', int(opens))
  elseif closed and written <= now then
    try('HDEL', ledger, 'closed') -- or a clock set back would close it again
  end

  -- The longest TTL lately in use is the greater of this period's and the last
  -- one's. A period lasts that long, so every live lease is renewed within it.
  local own, current, previous, periodEnds = tonumber(callTTL), tonumber(ttl) or 0, tonumber(ttlBefore) or 0, tonumber(ttlUntil) or 0
  if forgotAt > 0 and grantRun and grantRun ~= run then
    -- This ledger was saved before the restart. Leases that it lacks must run out, and their TTL be remembered until then.
    local ends = forgotAt + math.min(math.max(current, previous), 30000) * 1000
    if ends > now and ends > closedUntil then closedUntil, closedBecause = ends, 3 end
    periodEnds = math.max(periodEnds, ends)
  end
  if own > 0 and now > periodEnds then
    previous, current = now < periodEnds + current * 1000 and current or 0, own
    periodEnds = now + math.max(previous, current) * 1000
    try('HSET', ledger, 'ttl', int(current), 'ttl_before', int(previous), 'ttl_until', int(periodEnds))
  elseif own > current then
    current = own
    try('HSET', ledger, 'ttl', int(own))
  end
  longestTTL = current > previous and current or previous
end

-- raiseMark returns the new mark as text. A grant also records which server made it.
local function raiseMark(to, isGrant)
  local text = int(to)
  if isGrant and (grantRun ~= run or grantPrimaryID ~= primaryID) then
    call('HSET', ledger, 'mark', text, 'run', run, 'term', primaryID)
    grantRun, grantPrimaryID = run, primaryID
  else
    call('HSET', ledger, 'mark', text)
  end
  mark, marksExtensions = to, false
  return text
end

