-- guard.lua: expiries that survive an eviction.
--
-- Under a volatile-* policy Redis may evict a lock's hash while its holder works.
-- So each lease also has a guard: a field of the ledger, which has no expiry and is
-- not evicted with it. A guard with the owner '' keeps everybody out.
--
-- Uses: call match int now guarded ledger mark marksExtensions raiseMark
-- Defines: guard guardOf expire remove

local function guard(key, owner, ms)
  if guarded then call('HSET', ledger, 'guard:' .. key, int(now + ms * 1000) .. ' ' .. owner, 'may_evict', '1') end
end

-- guardOf returns the owner of a live guard, and the ms left of its lease.
local function guardOf(key)
  local value = guarded and call('HGET', ledger, 'guard:' .. key)
  if not value then return end
  local expires, owner = match(value, '^(%d+) (.*)')
  if expires and tonumber(expires) >= now then return owner, math.ceil((expires - now) / 1000) end
end

local function expire(key, owner, ms)
  -- PEXPIRE goes first: a script that has written may go on when memory is full.
  call('PEXPIRE', key, ms)
  guard(key, owner, ms)
  -- Redis may go back to a copy that lacks only this extension, and in which the lock
  -- expires under its holder. Where INFO would not show that, the lower mark does.
  if marksExtensions then raiseMark(mark + 1) end
end

local function remove(key)
  call('DEL', key)
  -- A client that cannot read INFO keeps guards even where others do not.
  if ledger then call('HDEL', ledger, 'guard:' .. key) end
end

