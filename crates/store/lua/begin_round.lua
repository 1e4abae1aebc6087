-- Read what the committer must know before it compares Redis with Kafka. Writes nothing.
--
-- Reply  time, this server's id, { paused, when the pauses last changed }
return { micros, server_id(), call('HMGET', STATE, 'paused', 'pauses_at') }
