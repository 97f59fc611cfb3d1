-- base.lua: what every script starts with.
--
-- Redis scripts cannot import each other, so internal/store/scripts.go joins an
-- operation's file to the files under lib/ that it needs. The result runs from top
-- to bottom, once for each call. Each file lists the names that it takes from those
-- before it and the names that it offers, and assigns only to its own variables.
--
-- miniredis miscompiles `x = a == b and not c and not d` for a local x that
-- exists already. Use an if, or a new local. It also assigns several locals from left
-- to right, so that `a, b = c, a` gives b the new a. Write `b, a = a, c`.
--
-- Defines: call try find format match unpack int PLACE_MS READONLY

-- try returns an error as {err = text}, which unpack reads as no values at all.
local call, try, find, format, match, unpack = redis.call, redis.pcall, string.find, string.format, string.match, unpack

-- int makes text of a number. Lua's own way keeps 14 digits, and a time in microseconds has 16.
local function int(n) return format('%d', n) end

-- A waiter loses its place in a lock's line unless it asks again within this time.
local PLACE_MS = 3000

-- go-redis drops its connection to a replica only if the error starts like this.
local READONLY = "READONLY You can't write against a read only replica."

