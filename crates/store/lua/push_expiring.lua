-- Append to a list that expires, such as that of the seek requests. This is a script so that it
-- also works when Redis is full, since a seek may be what empties it.
--
-- KEYS   the list
-- ARGV   the value, the list's life in ms
-- Reply  time, 1
local list = key()
call('RPUSH', list, arg())
call('PEXPIRE', list, arg())
return { micros, 1 }
