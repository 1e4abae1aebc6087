-- Append events to the prioritizer's inbox. This is a script so that a full Redis accepts them too.
--
-- ARGV   their kind, count, then the events
-- Reply  time, 1
local kind = arg()
for _ = 1, number() do
  post_event(kind, arg())
end
return { micros, 1 }
