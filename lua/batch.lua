-- batch.lua: the body of every script. It runs the script's operation on each
-- of its locks.
--
-- Arguments
--   ARGV[3], ARGV[4]  the operation's last two arguments, the same for all
--   KEYS[1 + i]       the i-th lock
--   ARGV[4 + i]       its token
-- Results
--   {first, last, longest, i, result, j, result, ...}
--     first, last  the tokens of this call's plain grants
--     longest      the longest TTL lately in use here, in ms; 0 if not read
--     i, result    for each lock whose result is not 1; an error is a string
--   After STALE, which no later lock is tried beyond, that result is
--   {6, info}, with the text of INFO or its error.

local results, ms, detail, count = {0, 0, 0}, ARGV[3], ARGV[4], #KEYS - 1
local at = 0

local function runRest()
  local keys, tokens = KEYS, ARGV
  for i = at + 1, count do
    at = i
    local result = operation(keys[i + 1], tokens[i + 4], ms, detail)
    if result ~= 1 then results[#results + 1], results[#results + 2] = i, result end
  end
end

-- One lock's error must not fail the others.
while true do
  local ok, problem = pcall(runRest)
  if ok then break end
  problem = type(problem) == 'table' and problem.err or tostring(problem)
  -- Only a plain READONLY makes the client drop its connection to a replica.
  if find(problem, 'READONLY', 1, true) then return {err = "READONLY You can't write against a read only replica."} end
  results[#results + 1] = at
  if problem == 'STALE' then
    local info = pcallRedis('INFO')
    results[#results + 1] = {6, type(info) == 'table' and info.err or info}
    break
  end
  results[#results + 1] = problem
end

results[1], results[2], results[3] = first or 0, top or 0, longest
return results
