-- Read what the committer must know at the start of a round, in which it compares Redis with Kafka.
-- Writes nothing.
--
-- Reply  time, this server's id, { paused, when the pauses last changed }
return { micros, server_id(), call('HMGET', STATE, 'paused', 'pauses_at') }
