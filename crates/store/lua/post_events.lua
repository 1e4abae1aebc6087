-- Append events to the inbox. A script, so that a full Redis takes them too.
--
-- ARGV   their kind, count, then the events
-- Reply  time, 1
local kind = arg()
for _ = 1, number() do
  post_event(kind, arg())
end
return { micros, 1 }
