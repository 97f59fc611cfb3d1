-- release_plain.lua: the common case of release.lua. It starts that script,
-- because checking the server and reading the ledger cost more than this does.
--
-- Without a line, a revocation or a minimum hold, releasing a lock is deleting
-- it and its guard.
--
-- Arguments
--   those of ledger.lua, batch.lua and release.lua
-- Results
--   that of batch.lua if every lock is the caller's own, and that plain.
--   Otherwise it changes nothing, and the script goes on.

if ARGV[3] == '0' and KEYS[1] ~= KEYS[2] then
  local try, keys, tokens, plain = redis.pcall, KEYS, ARGV, 0
  for i = 2, #keys do
    local f = try('HMGET', keys[i], 'owner', 'next:', 'revoked')
    if f[1] ~= tokens[i + 3] or f[2] or f[3] then break end
    plain = plain + 1
  end
  if plain == #keys - 1 and type(try('DEL', unpack(keys, 2))) == 'number' then
    -- Ask the ledger about guards: nothing has checked what the caller believes.
    if try('HGET', keys[1], 'may_evict') then
      local guards = {}
      for i = 2, #keys do guards[i - 1] = 'guard:' .. keys[i] end
      try('HDEL', keys[1], unpack(guards))
    end
    return {0, 0, 0}
  end
end
