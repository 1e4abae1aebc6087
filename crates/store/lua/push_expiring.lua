-- Append to a list that expires, also when Redis is full: a seek may be what empties it.
--
-- KEYS   the list
-- ARGV   the value, the list's life in ms
-- Reply  time, 1
local list = key()
call('RPUSH', list, arg())
call('PEXPIRE', list, arg())
return { micros, 1 }
