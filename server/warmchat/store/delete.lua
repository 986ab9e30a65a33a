-- Deletes a session and says so in the same step. Returns 1, 0 if there was none, or -1 if it has gone past ARGV[1].
local seq = redis.call('HGET', KEYS[1], 'seq')
if seq and ARGV[1] ~= '' and seq ~= ARGV[1] then
  return -1
end
if redis.call('DEL', unpack(KEYS)) == 0 then
  return 0
end
for index = 2, #ARGV, 2 do
  redis.call('PUBLISH', ARGV[index], ARGV[index + 1])
end
return 1
