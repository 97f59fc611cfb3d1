-- share_plain.lua: what release_plain.lua is to release.lua. If a lock has one seat
-- and no line, the release of that seat is deleting the lock, its guard and the seat's copy.
--
-- Arguments
--   those of leaveSeat in share.lua
-- Results
--   that of lib/batch.lua if the call is about one such lock. Otherwise it changes nothing, and the script goes on.

if #KEYS == 2 and ARGV[3] == '0' and KEYS[1] ~= KEYS[2] and string.sub(ARGV[4], 1, 10) == 'leaveSeat ' then
  local try, key, field = redis.pcall, KEYS[2], 'seat:' .. string.match(ARGV[5], ' (.*)')
  local owner, count, line, revoked, seat = unpack(try('HMGET', key, 'owner', 'count', 'next:', 'revoked', field))
  local weight, named = string.match(seat or '', '^%d+ (%d+) %d+ h %- (.*)')
  if weight and weight == count and named == owner and not (line or revoked) and try('DEL', key) == 1 then
    try('HDEL', KEYS[1], 'guard:' .. key, field)
    return {0, 0, 0}
  end
end

