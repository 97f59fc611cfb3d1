-- resume.lua: take over a hold that release.lua has detached. Safe to repeat.
--
-- Uses: call try match unpack int DONE BUSY NOT_OWNER now closedUntil refuseClosed
--   ledger guarded guardOf expire lastFenceText takeFences release readGroup dissolveGroup
-- Defines: resume undoResume

-- resume gives the lock to a new lease, with a greater fencing token.
--   argument  "secret owner"
--   Results   {DONE, fence, fence, note}; NOT_OWNER if the secret is of no use; or as acquire.lua
local function resume(key, argument, expiry)
  if closedUntil > now then return refuseClosed() end
  local secret, owner = match(argument, '^(%S+) (.*)')
  local holder, count, revoked, fence, ticket, note = unpack(try('HMGET', key, 'owner', 'count', 'revoked', 'fence', 'ticket', 'note'))
  local noteOwner, text = match(note or '', '^([^\n]*)\n(.*)')
  if revoked then return NOT_OWNER end
  if not holder or noteOwner ~= holder then text = '' end

  if holder == owner and count ~= '0' then -- the reply was lost
    expire(key, owner, int(math.max(call('PTTL', key), tonumber(expiry))))
    return {DONE, tonumber(fence), tonumber(fence), text}
  end
  ticket = ticket or guarded and match(call('HGET', ledger, 'ticket:' .. key) or '', '^%d+ (.*)')
  local stored, expires, detacher = match(ticket or '', '^(%S+) (%d+) (.*)')
  if stored ~= secret or tonumber(expires) <= now then return NOT_OWNER end
  local group, lockOwner = readGroup(key)
  local evicted = call('EXISTS', key) == 0 and guardOf(key) == ''
  if lockOwner ~= detacher and not evicted then return NOT_OWNER end
  if group and #group > 0 then return {BUSY, -1, 20} end -- a borrower entered just before the Detach
  dissolveGroup(key)
  fence = takeFences(0)
  call('HSET', key, 'owner', owner, 'count', '1', 'fence', lastFenceText, 'since', lastFenceText, 'resumed', secret .. ' ' .. expires .. ' ' .. owner)
  call('HDEL', key, 'seq', 'spare', 'ticket')
  call('HDEL', ledger, 'ticket:' .. key)
  if text ~= '' then call('HSET', key, 'note', owner .. '\n' .. text) end
  expire(key, owner, expiry)
  return {DONE, fence, fence, text}
end

-- undoResume follows a Resume that gave up before its answer came. If that one has got
-- the lock all the same, it is detached again, so that the ticket can be tried once more.
local function undoResume(key, owner)
  local secret, expires, resumer = match(unpack(try('HMGET', key, 'resumed')) or '', '^(%S+) (%d+) (.*)')
  local left = resumer == owner and int(math.max(0, math.ceil((expires - now) / 1000))) or '0'
  return release(key, left == '0' and owner or owner .. '\n' .. secret .. ' ' .. left, left, '')
end

