-- heard.lua: pass over waiters that were killed, where they would keep out those behind them.
--
-- Uses: try now lacksPubSub leaveLine liveAfter channelOf
-- Defines: firstInLine

-- firstInLine returns the first waiter that listens, or has asked within 0.9 s, as one
-- that cannot listen does. For the latter it also returns the ms left of that time.
local function firstInLine(key, line, caller)
  while true do
    local first, asked = liveAfter(key, line, line, 100)
    if not first or first == caller or lacksPubSub == '1' or try('PUBSUB', 'NUMSUB', channelOf(first))[2] ~= 0 then return first end
    local left = math.ceil(900 - (now - asked) / 1000)
    if left > 0 then return first, left end
    leaveLine(key, first)
  end
end

