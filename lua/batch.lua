-- batch.lua: the script's body. It runs one operation for each lock.
--
-- Arguments
--   KEYS[1 + i]          the i-th operation's lock
--   ARGV[4i - 1, 4i + 2] its letter (see below) and three arguments
-- Results
--   A list: each operation's result, or its error as a string; then
--     first, last  the tokens of this call's plain grants
--     longest      the longest TTL lately in use here, in ms; 0 if not read
--     info         only after a STALE: the text of INFO, or its error

local operations = {a = acquire, n = renew, r = release, v = revoke, i = inspect}
local results, count, stale = {}, #KEYS - 1, false

for i = 1, count do
  local at = 4 * i
  -- One lock's error must not fail the others.
  local ok, result = false, 'STALE'
  if not stale then ok, result = pcall(operations[ARGV[at - 1]], KEYS[i + 1], ARGV[at], ARGV[at + 1], ARGV[at + 2]) end
  if not ok then
    result = type(result) == 'table' and result.err or tostring(result)
    -- Only a plain READONLY makes the client drop its connection to a replica.
    if find(result, 'READONLY', 1, true) then
      return {err = "READONLY You can't write against a read only replica."}
    end
    stale = result == 'STALE'
  end
  results[i] = result
end

results[count + 1], results[count + 2], results[count + 3] = firstText and tokensAfter(mark) or 0, top or 0, longest
if stale then
  local info = pcallRedis('INFO')
  results[count + 4] = type(info) == 'table' and info.err or info
end
return results
