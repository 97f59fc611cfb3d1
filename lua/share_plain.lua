-- share_plain.lua: what release_plain.lua is to release.lua. If a lock has one seat
-- and no line, the release of that seat is deleting the lock, its guard and the seat's copy.
--
-- Arguments
--   those of leaveSeat in share.lua
-- Results
--   that of lib/batch.lua if all of the call's locks are such. Otherwise it changes nothing, and the script goes on.

if ARGV[3] == '0' and KEYS[1] ~= KEYS[2] and string.sub(ARGV[4], 1, 10) == 'leaveSeat ' then
  local try, match, keys, args, plain, fields = redis.pcall, string.match, KEYS, ARGV, true, {}
  for i = 2, #keys do
    local field = 'seat:' .. match(args[i + 3], ' (.*)')
    local owner, count, line, revoked, seat = unpack(try('HMGET', keys[i], 'owner', 'count', 'next:', 'revoked', field))
    local weight, named = match(seat or '', '^%d+ (%d+) %d+ h %- (.*)')
    if not weight or weight ~= count or named ~= owner or line or revoked then
      plain = false
      break
    end
    fields[i - 1] = field
  end
  if plain and type(try('DEL', unpack(keys, 2))) == 'number' then
    if try('HGET', keys[1], 'may_evict') then
      for i = 2, #keys do fields[#fields + 1] = 'guard:' .. keys[i] end
      try('HDEL', keys[1], unpack(fields))
    end
    return {0, 0, 0}
  end
end

