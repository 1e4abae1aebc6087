-- Note that the committer has compared Redis with Kafka, or has found that it cannot.
--
-- ARGV   when it began to, 1 to halt the work | 0 to let it run | "" to leave that as it is
-- Reply  time, 1
call('HSET', STATE, 'checked', arg())
local halt = number()
if halt == 1 then
  call('HSET', STATE, 'halted', 1)
elseif halt == 0 and call('HDEL', STATE, 'halted') == 1 then
  wake(WAKE_WORKERS)
end
return { micros, 1 }
