-- contend.lua: answer an acquire that cannot just take a free lock. For arguments and results, see acquire.lua.
--
-- Uses: call try find unpack int DONE BUSY CLOSED NOT_A_LOCK now closedUntil closedBecause expire joinLine handOver spareLine
-- Defines: refuseClosed contend

local function refuseClosed() return {CLOSED, math.ceil((closedUntil - now) / 1000), closedBecause} end

-- contend is for a key that exists, and left is its PTTL. It returns nothing if
-- a minimum hold has just ended, and the caller must start again.
local function contend(key, owner, expiry, detail, left)
  local fields = try('HMGET', key, 'owner', 'count', 'fence', 'since', 'revoked', 'spare', 'members')
  if fields.err then
    if not find(fields.err, 'WRONGTYPE', 1, true) then error(fields.err, 0) end
    -- A string is another library's lock.
    return call('TYPE', key).ok == 'string' and {BUSY, left, -1} or {NOT_A_LOCK}
  end
  local holder, count, fence, since, revoked, spare, members = unpack(fields)
  fence, since = tonumber(fence or ''), tonumber(since or '')
  if not (holder and count and fence and since) then
    -- Not made here, so never changed; respected if it looks like a lock.
    return holder and count and left >= 0 and {BUSY, left, -1} or {NOT_A_LOCK}
  end

  if count == '0' then -- a minimum hold, whose holder has unlocked
    left = left - (spare or 0)
    if left <= 0 then
      handOver(key, since)
      return nil
    end
  elseif holder == owner and not revoked then -- the reply was lost, or the lock was handed over
    -- A copy of this request that runs after an Export must not cut short a borrower's lease.
    expire(key, owner, members and int(math.max(left, tonumber(expiry))) or expiry)
    return {DONE, fence, since}
  end
  if #detail > 1 and holder ~= owner then
    joinLine(key, '', owner, detail)
    if count == '0' and not spare then spareLine(key, left) end
  end
  -- since is a token, and can be a little ahead of a clock that shows only milliseconds.
  return {BUSY, left, math.floor(math.abs(now - since) / 1000)}
end

