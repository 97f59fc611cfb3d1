-- heard.lua: pass over waiters that were killed, where they would keep out those behind them.
--
-- Uses: try find now lacksPubSub leaveLine liveAfter channelOf
-- Defines: firstInLine

-- firstInLine returns the first waiter that listens or has said that it polls, and its place. It may also be
-- one that asked within 0.9 s, and is perhaps about to subscribe. It then returns the ms left of that time too.
local function firstInLine(key, line, caller)
  while true do
    local first, asked, _, _, place = liveAfter(key, line, line, 100)
    if not first or first == caller or lacksPubSub == '1' or find(place, ' polls', 1, true) or try('PUBSUB', 'NUMSUB', channelOf(first))[2] ~= 0 then
      return first, place
    end
    local left = math.ceil(900 - (now - asked) / 1000)
    if left > 0 then return first, place, left end
    leaveLine(key, first)
  end
end

