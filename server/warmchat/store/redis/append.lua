-- Applies one Append, and returns 1 if it applied now or had already applied (a retry), and otherwise 0.
local session, events, messages, order, turns = unpack(KEYS)
local change = cjson.decode(ARGV[1])

local held = redis.call('HMGET', session, 'writer', 'seq', 'title', 'lease')
local writer, last = held[1], tonumber(held[2]) or 0
local count = #change.events
if count > 0 and writer == change.writer and last == change.after + count then
  return 1
end
-- `lease` is the expiry time in milliseconds, always by Redis's clock, or 0 while no turn is running.
local clock = redis.call('TIME')
local now, lease = clock[1] * 1000 + math.floor(clock[2] / 1000), tonumber(held[4]) or 0
local may_write = change.claim and lease <= now
if writer == change.writer then
  may_write = lease == 0 or lease > now
end
if last ~= change.after or not may_write then
  return 0
end
if last == 0 and (count == 0 or not change.meta) then
  return 0
end

if (held[3] or '') == '' then
  redis.call('HSET', session, 'title', change.title)
end
redis.call('HSET', session, 'writer', change.writer, 'seq', last + count, 'lease', change.lease > 0 and now + change.lease or 0)
if change.meta then
  redis.call('HSET', session, 'meta', change.meta)
end
-- XTRIM only marks entries as deleted, and an erased message's text would stay in Redis's memory and its files.
if change.keep_from > last then
  redis.call('DEL', events)
end
-- The writer delivers events to its local subscribers directly, so publish only if another server is subscribed.
local followed = count > 0 and redis.call('PUBSUB', 'NUMSUB', change.channel)[2] > change.own
for index, event in ipairs(change.events) do
  redis.call('XADD', events, (last + index) .. '-0', 'e', event)
  if followed then
    redis.call('PUBLISH', change.channel, change.origin .. ' event ' .. event)
  end
end
for _, message in ipairs(change.messages) do
  if redis.call('HSET', messages, message[1], message[2]) == 1 then
    redis.call('RPUSH', order, message[1])
  end
  redis.call('HSET', session, 'w:' .. message[1], change.words[message[1]])
end
if change.bloom then
  add_to_bloom(session, change.bloom)
end
for key, value in pairs(change.turns) do
  redis.call('HSET', turns, key, value)
end
if change.keep_from > 0 then
  redis.call('XTRIM', events, 'MINID', change.keep_from .. '-0')
end
return 1
