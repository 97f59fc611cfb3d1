-- shared_ticket.lua: the script of readers and permits that have been exported, and of their borrowers.
--
-- Arguments and results
--   ARGV[4] is that of share.lua, and names a function of borrow.lua, which describes the rest
--
-- Uses: forEachLock mark longestTTL action borrow renewShared leaveShared

local operations = {borrow = borrow, renewShared = renewShared, leaveShared = leaveShared}
return forEachLock(operations[action], function() return 0, mark, longestTTL end)
