-- shared.lua: the script of readers and permits.
--
-- Arguments and results
--   those of share.lua
--
-- Uses: forEachLock mark longestTTL lastFence action takeSeat renewSeat leaveSeat

local operations = {takeSeat = takeSeat, renewSeat = renewSeat, leaveSeat = leaveSeat}
return forEachLock(operations[action], function() return lastFence or 0, mark, longestTTL end)
