-- Read the pauses in one step. Writes nothing.
--
-- KEYS   pauses (hash)
-- Reply  time, the hash, { whether the whole queue is paused, the newest change that Kafka has }
return { micros, call('HGETALL', key()), call('HMGET', STATE, 'paused', 'pauses_saved') }
