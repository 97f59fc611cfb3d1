-- release_plain.lua: the common case of release.lua. It starts that script,
-- because defining the other files' functions costs more than this does.
--
-- A hash with only the four fields of a grant has no line and no revocation.
-- Without a guard or a minimum hold, releasing it is deleting it.
--
-- Arguments
--   those of batch.lua and release.lua
-- Results
--   that of batch.lua if every lock is such a hash and the caller's own.
--   Otherwise it changes nothing, and the script goes on.

if ARGV[1] == '' and ARGV[3] == '0' then
  local try, keys, tokens, i = redis.pcall, KEYS, ARGV, #KEYS
  while i > 1 and try('HLEN', keys[i]) == 4 and try('HGET', keys[i], 'owner') == tokens[i + 3] do i = i - 1 end
  if i == 1 and type(try('DEL', unpack(keys, 2))) == 'number' then return {0, 0, 0} end
end
