-- borrow.lua: lend a hold to other processes. All of it is safe to repeat.
--
-- Holds form a stack: the one that took the lock is at level 0, and a borrower is one
-- level above its lender. A member has the holds of one lease, from its `level` up. Its
-- `loans` has a word for each, with commas between: the secret in that hold's ticket, or
-- '-' if it lends nothing. A borrower enters only while nobody is above its lender. So
-- borrowers exclude each other, and one that has left still keeps the next out for as
-- long as a borrower of its own is inside.
--
-- The hold may also be a seat in a shared lock; lib/seat_members.lua then takes the place of
-- lib/members.lua. A reader's borrowers only read, so they do not exclude each other.
--
-- Uses: call match int DONE BUSY NOT_OWNER REVOKED now run ledger lostAt closedUntil refuseClosed
--   takeFences leaveLine joinLine wakeFirst firstInLine forgotten storeTicket memberOf
--   readGroup writeGroup renewOwner restoreOwner releaseOwner releaseGroup takeExpiry
-- Defines: borrow renewShared leaveShared

local borrow, renewShared, leaveShared

do
  -- topOf returns the highest level in use, the member that has it, and its word in that one's loans.
  local function topOf(group)
    local top, topMember, topSecret = -1
    for _, member in ipairs(group) do
      local level = member.level
      for secret in string.gmatch(member.loans, '[^,]+') do
        if level >= top then top, topMember, topSecret = level, member, secret end
        level = level + 1
      end
    end
    return top, topMember, topSecret
  end

  -- lenderOf returns the member with the hold that this secret lends, and that hold's level. With a C for
  -- its first letter, a secret is a reader's. It also works once the write hold only covers readers.
  local function lenderOf(group, secret)
    for _, member in ipairs(group or {}) do
      local level = member.level
      for word in string.gmatch(member.loans, '[^,]+') do
        if (word == secret or 'C' .. string.sub(word, 2) == secret) and (member.limit == 0 or member.limit > now) then return member, level end
        level = level + 1
      end
    end
  end

  local thisRun = string.sub(run, 1, 8)

  local function extend(member, expiry)
    member.expires, member.renewed, member.run = math.max(member.expires, now + expiry * 1000), now, thisRun
  end

  -- isDoubtful reports that a member may have left long ago, and come back with an old copy of
  -- the data. Its ticket would then let a caller in beside the borrower that has followed it.
  local function isDoubtful(member)
    return member.run ~= thisRun and member.run ~= '-' and thisRun ~= '-' or lostAt and member.renewed < lostAt
  end

  local function lineOf(secret) return '#' .. string.sub(secret, 2) end

  local function wakeNext(key, group)
    local _, _, secret = topOf(group)
    if secret then wakeFirst(key, lineOf(secret)) end
  end

  -- borrow enters a hold by its ticket.
  --   argument  "secret waits owner". waits is 1 to take a place in the loan's line
  --   Results   {DONE, fence, since, lock's owner, level, ms to its limit or -1};
  --             NOT_OWNER if the secret lends nothing; or as acquire.lua
  borrow = function(key, argument, expiry)
    if closedUntil > now then return refuseClosed() end
    local secret, waits, owner = match(argument, '^(%S+) (%d) (.*)')
    local group, _, _, revoked = readGroup(key)
    local member, line = memberOf(group, owner), lineOf(secret)
    local lender, level = lenderOf(group, secret)
    if revoked or not (member or lender and not group.admitsNone) then
      leaveLine(key, owner)
      return NOT_OWNER
    end
    if not member then
      local top, inside = topOf(group)
      local doubtful = isDoubtful(lender)
      -- Have a lender that is still there renew now; see check.lua.
      if doubtful and now - tonumber(call('HGET', ledger, 'renew') or '0') > 5000000 then call('HSET', ledger, 'renew', int(now)) end
      if group.admitsAll then top = level end
      if top > level or doubtful or not group.admitsAll and (firstInLine(key, line, owner) or owner) ~= owner then
        if waits == '1' then joinLine(key, line, owner, '0 0 0') end
        return {BUSY, top > level and math.ceil((inside.expires - now) / 1000) or 100, 20}
      end
      takeFences(0) -- records a grant, after which a borrower that Redis has forgotten cannot come back
      leaveLine(key, owner)
      member = {expires = 0, limit = lender.limit, level = level + 1, seq = 0, loans = '-', owner = owner}
      group[#group + 1] = member
    end
    extend(member, expiry)
    writeGroup(key, group)
    local limit = member.limit == 0 and -1 or math.max(0, math.floor((member.limit - now) / 1000))
    return {DONE, tonumber(group.fence), tonumber(group.since), group.owner, member.level, limit}
  end

  -- rejoin lets a borrower back into a lock that Redis has forgotten it in, if nobody can have entered since.
  local function rejoin(key, lockOwner, holder, last, survived)
    if holder ~= lockOwner then return restoreOwner(key, lockOwner, last, survived) end
    local replaced, emptied = forgotten(survived)
    return ledger and (replaced or emptied)
  end

  -- renewShared renews a lender's or a borrower's lease, and writes its loans. A lender's first one makes the group.
  --   argument  "level limit loans lock's owner", a newline, and the hold of reenter.lua. limit is in ms, or 0
  --   Results   as reenter.lua
  renewShared = function(key, argument, expiry)
    local level, limit, loans, lockOwner, hold = match(argument, '^(%d+) (%d+) (%S+) ([^\n]*)\n(.*)')
    local seq, fence, last, survived, owner = match(hold, '^(%d+) %d+ (%d+) (%d+) (%d) ([^\n]*)')
    local group, holder, count, revoked = readGroup(key, lockOwner)
    if holder ~= lockOwner then group, revoked = nil, nil end
    local member = memberOf(group, owner)
    if revoked then
      return REVOKED
    elseif owner == lockOwner then
      local result = group and group.left and NOT_OWNER or renewOwner(key, hold, expiry)
      if result ~= DONE then return result end
    elseif not (member or rejoin(key, lockOwner, holder, last, survived == '1')) then
      return NOT_OWNER
    end

    if not group then
      group = {keepUntil = 0, fence = fence, since = last, owner = lockOwner}
      local found = owner ~= lockOwner and holder == lockOwner
      local left = found and takeExpiry(key, lockOwner) or 0
      if found and count == '0' then
        -- The lender has unlocked meanwhile, and the expiry is that of its minimum or detached hold.
        group.left, group.keepUntil = true, now + left * 1000
      elseif left > 0 then
        -- This copy of the data is from before the Export, so the expiry is the lender's lease.
        group[1] = {expires = now + left * 1000, renewed = 0, run = '-', limit = 0, level = 0, seq = 0, loans = '-', owner = lockOwner}
      end
    end
    if not member then
      member = {expires = 0, limit = 0, level = tonumber(level), seq = -1, owner = owner}
      group[#group + 1] = member
    end
    extend(member, expiry)
    if tonumber(seq) > member.seq then
      member.seq, member.loans, member.limit = tonumber(seq), loans, limit == '0' and 0 or now + limit * 1000
    end
    writeGroup(key, group)
    wakeNext(key, group)
    return DONE
  end

  -- leaveShared ends a lender's or a borrower's lease, or a wait for a loan. The last to leave releases the lock.
  --   argument  "borrows last owner", and perhaps a ticket. borrows is 0 for the lease that took
  --             the lock. For the rest, for keep and for the results, see release.lua; a last of 0 is none
  leaveShared = function(key, argument, keep)
    local borrows, last, owner, ticket = match(argument, '^(%d) (%d+) ([^\n]*)(.*)')
    local group, _, _, revoked = readGroup(key)
    local _, index = memberOf(group, owner)
    if borrows == '0' and not (group and group.owner == owner) then
      return releaseOwner(key, owner .. ticket, keep, last == '0' and '' or last)
    elseif borrows == '1' and not index then
      leaveLine(key, owner)
      if group then wakeNext(key, group) end
      local replaced, emptied = forgotten(last ~= '0')
      return ledger and (replaced or emptied) and DONE or NOT_OWNER
    end

    if index then table.remove(group, index) end
    if revoked then
      group.keepUntil = 0
    elseif borrows == '0' and not group.left then
      group.left, group.keepUntil = true, now + keep * 1000
      call('HDEL', key, 'ticket') -- a script that has deleted something may go on when memory is full
      storeTicket(key, owner, ticket)
    end
    if #group == 0 then return releaseGroup(key, group.owner, int(math.max(0, math.ceil((group.keepUntil - now) / 1000)))) end
    writeGroup(key, group, revoked)
    wakeNext(key, group)
    return revoked and REVOKED or DONE
  end
end

