-- Note that the committer has compared Redis with Kafka, or has found that it cannot.
--
-- ARGV   when it began to
-- Reply  time, 1
call('HSET', STATE, 'checked', arg())
return { micros, 1 }
