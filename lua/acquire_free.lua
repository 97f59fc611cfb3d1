-- acquire_free.lua: the common case of acquire.lua. It takes the locks that are free, before
-- the script spends time on defining what only a busy one needs.
--
-- Arguments
--   those of acquire.lua
-- Results
--   that of lib/batch.lua if every lock was free. Otherwise the script goes on, and
--   `missed` has the owner ids that have not got theirs. The others have, each with the
--   token firstFence. If `missed` is nil, acquire.lua must ask for them all.
--
-- Uses: call try unpack int now lacksCopy ledger mark closedUntil longestTTL guarded lastFence lastFenceText takeFences
-- Defines: missed firstFence

local missed, firstFence

if ledger and closedUntil <= now then
  -- After an error, acquire.lua asks again for each lock, and reports it for those that it concerns.
  local ok, busy, first, count = pcall(function()
    local keys, args, busy, count, first, model = KEYS, ARGV, {}, 0, nil, nil
    local expiry, fields, guards, written = args[3], nil, nil, nil
    if guarded then
      fields, written = {}, {'may_evict', '1'}
      for i = 2, #keys do fields[i - 1] = 'guard:' .. keys[i] end
      guards = call('HMGET', ledger, unpack(fields))
    end
    local expires = guarded and int(now + expiry * 1000) .. ' '
    for i = 2, #keys do
      local key, owner, taken = keys[i], args[i + 3], false
      if guards and guards[i - 1] then
        taken = false -- it may be held although its key was evicted
      elseif model and lacksCopy == '0' and try('COPY', model, key) == 1 then
        -- One command has found the key free, and given it the fields and the expiry.
        taken = call('HSET', key, 'owner', owner)
      elseif call('PTTL', key) == -2 then
        if not model then first, model = takeFences(string.sub(args[4], -1) == '1' and mark or 0), key end
        call('HSET', key, 'owner', owner, 'count', '1', 'fence', first == lastFence and lastFenceText or int(first), 'since', lastFenceText)
        taken = call('PEXPIRE', key, expiry)
      end
      if taken then
        count = count + 1
        if written then written[2 * count + 1], written[2 * count + 2] = fields[i - 1], expires .. owner end
      else
        busy[owner] = true
      end
    end
    if written and count > 0 then call('HSET', ledger, unpack(written)) end
    return busy, first, count
  end)
  if ok and count == #KEYS - 1 then return {first, mark, longestTTL} end
  if ok then missed, firstFence = busy, first end
end

