-- Adds an erasure to the stream KEYS[1], and publishes it. ARGV has the channel, the message's start, a token for the
-- answers, and the erasure as JSON. Returns the number of servers that are subscribed.
local channel, start, token, erasure = unpack(ARGV)
local ENTRIES, SECONDS = 10000, 86400
local id = redis.pcall('XADD', KEYS[1], 'MAXLEN', '~', ENTRIES, '*', 'e', erasure) -- fails if Redis is out of memory
redis.call('EXPIRE', KEYS[1], SECONDS)
redis.call('PUBLISH', channel, start .. cjson.encode({erasure, token, type(id) == 'string' and id}))
return redis.call('PUBSUB', 'NUMSUB', channel)[2]
