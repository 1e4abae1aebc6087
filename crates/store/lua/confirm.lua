-- Store the commits that Kafka has confirmed, which the committer copies here for the workers. This
-- is a script because a full Redis would refuse a plain HSET.
--
-- KEYS   confirmed (hash)
-- ARGV   pairs of a partition and its commit
-- Reply  time, 1
local confirmed = key()
for _ = 2, #ARGV, 2 do
  call('HSET', confirmed, arg(), arg())
end
return { micros, 1 }
