-- Store the lag monitor's decision, also in a full Redis: that is when workers are needed most.
--
-- KEYS   scales (hash)
-- ARGV   service, decision
-- Reply  time, 1
local service = arg()
call('HSET', key(), service, arg())
return { micros, 1 }
