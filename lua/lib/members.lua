-- members.lua: keep a lock taken for as long as any lease that shares it is live.
--
-- Each member has its own expiry, and the key expires with the last. Where the hash can be
-- evicted, the ledger has a copy of the list: the member that put the hash back would not
-- know of the others, and its unlock would free the lock under them.
--
-- Uses: call try match unpack int now ledger guarded guardOf expire restore parseGroup formatGroup endOfGroup setCount release
-- Defines: readGroup writeGroup dissolveGroup renewOwner restoreOwner releaseOwner releaseGroup takeExpiry

-- readGroup returns the lock's group, if it has one, and its fields owner, count and revoked.
local function readGroup(key)
  local holder, count, revoked, text = unpack(try('HMGET', key, 'owner', 'count', 'revoked', 'members'))
  local group = text and parseGroup(text, holder, now)
  local copy = not group and guarded and match(call('HGET', ledger, 'members:' .. key) or '', '^%d+ (.*)')
  if copy and holder then
    group = parseGroup(copy, holder, now)
  elseif copy then
    local guardOwner, guardLeft = guardOf(key)
    group = parseGroup(copy, guardOwner, now)
    if not (group and restore(key, guardOwner, group.since, false)) then return end
    call('PEXPIRE', key, int(math.max(1, guardLeft)))
    call('HSET', key, 'fence', group.fence, 'members', copy)
    holder, count = guardOwner, '1'
  end
  return group, holder, count, revoked
end

-- writeGroup stores a group that has at least one member.
local function writeGroup(key, group, revoked)
  local ends, text = endOfGroup(group), formatGroup(group)
  expire(key, revoked and '' or group.owner, int(math.ceil((ends - now) / 1000)))
  call('HSET', key, 'members', text)
  -- It starts with an expiry, so that it is swept like a guard.
  if guarded then call('HSET', ledger, 'members:' .. key, int(ends) .. ' ' .. text) end
end

local function dissolveGroup(key)
  call('HDEL', key, 'members')
  if ledger then call('HDEL', ledger, 'members:' .. key) end
end

-- These three act on the lease that took the lock, as if it had no borrowers.
local renewOwner, restoreOwner, releaseOwner = setCount, restore, release

-- releaseGroup follows the last member's leaving.
local function releaseGroup(key, owner, keep)
  dissolveGroup(key)
  return release(key, owner, keep, '')
end

-- takeExpiry returns the ms left of a lock that has no group. If they are those of a minimum
-- or detached hold, the lock counts as held again, and the caller must remember them.
local function takeExpiry(key)
  local left, count, spare = call('PTTL', key), unpack(call('HMGET', key, 'count', 'spare'))
  if count ~= '0' then return left end
  call('HDEL', key, 'spare')
  call('HSET', key, 'count', '1')
  return math.max(0, left - (spare or 0))
end

