-- fence.lua: fencing tokens.
--
-- A grant gets the microseconds since the grant before it as its tokens, so
-- that a process can hand the lock on without asking for more. None is ahead
-- of the clock, which covers a lost mark, and all are under the new mark,
-- which covers a clock set back. Tokens only order the holders of one lock,
-- so the grants of one call can share them.

-- Running out ends a process's turn, so very short holds keep others waiting less.
local MAX_TOKENS = 512
local topText

-- tokensAfter returns the least token of a grant whose greatest is top. After 0
-- there is just one.
local function tokensAfter(previous)
  if not top then
    local last = now > mark and now or mark + 1
    topText = int(last)
    if grantRun == run and grantTerm == term then
      call('HSET', ledger, 'mark', topText)
    else
      call('HSET', ledger, 'mark', topText, 'run', run, 'term', term)
    end
    top, grantRun, grantTerm = last, run, term
  end
  if previous == 0 or previous >= top then return top end
  return math.max(previous, top - MAX_TOKENS) + 1
end
