BEGIN TRANSACTION;
CREATE TABLE events (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, seq INTEGER NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (session, seq)
);
INSERT INTO "events" VALUES(1,15,'[15,"701a66954c52",{"type":"turn.done","turn":"5b5fe7aa482b9948","message":{"id":"2JE1n3a6svTm","parent":"SXkb0Iwy0dFN","turn":"5406f66c","role":"assistant","content":"a mistake","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":307,"cached_tokens":273,"completion_tokens":10,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":23.54,"total_ms":121.32}},"amends":true},null]');
INSERT INTO "events" VALUES(1,16,'[16,"701a66954c52",{"type":"turn.started","turn":"35ec4bbb","messages":[{"id":"m6E5yasn60Mq","parent":"2JE1n3a6svTm","turn":"35ec4bbb","role":"user","content":"say 日本語の鳥"},{"id":"BslaAEQjwWWz","parent":"m6E5yasn60Mq","turn":"35ec4bbb","role":"assistant","content":"","reason":null,"model":"HuggingFaceTB/SmolLM2-360M-Instruct"}]},null]');
INSERT INTO "events" VALUES(1,17,'[17,"701a66954c52",{"type":"delta","turn":"35ec4bbb","text":"日"},{"tokens":[166,249,102],"first_token_ms":126.84}]');
INSERT INTO "events" VALUES(1,18,'[18,"701a66954c52",{"type":"delta","turn":"35ec4bbb","text":"本"},{"tokens":[166,254,109]}]');
INSERT INTO "events" VALUES(1,19,'[19,"701a66954c52",{"type":"delta","turn":"35ec4bbb","text":"語"},{"tokens":[168,107,256]}]');
INSERT INTO "events" VALUES(1,20,'[20,"701a66954c52",{"type":"delta","turn":"35ec4bbb","text":"の"},{"tokens":[163,227,110]}]');
INSERT INTO "events" VALUES(1,21,'[21,"701a66954c52",{"type":"delta","turn":"35ec4bbb","text":"鳥"},{"tokens":[169,115,102]}]');
INSERT INTO "events" VALUES(1,22,'[22,"701a66954c52",{"type":"turn.done","turn":"35ec4bbb","message":{"id":"BslaAEQjwWWz","parent":"m6E5yasn60Mq","turn":"35ec4bbb","role":"assistant","content":"日本語の鳥","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":369,"cached_tokens":0,"completion_tokens":16,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":126.84,"total_ms":286.32}}},null]');
INSERT INTO "events" VALUES(1,23,'[23,"701a66954c52",{"type":"turn.started","turn":"a9f576fe","messages":[{"id":"SRh2bPiGBeZY","parent":"BslaAEQjwWWz","turn":"a9f576fe","role":"user","content":"say A heron is a wading bird"},{"id":"JrXJYG2NTHkm","parent":"SRh2bPiGBeZY","turn":"a9f576fe","role":"assistant","content":"","reason":null,"model":"HuggingFaceTB/SmolLM2-360M-Instruct"}]},null]');
INSERT INTO "events" VALUES(1,24,'[24,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":"A"},{"tokens":[36],"first_token_ms":24.45}]');
INSERT INTO "events" VALUES(1,25,'[25,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":" he"},{"tokens":[224,75,72]}]');
INSERT INTO "events" VALUES(1,26,'[26,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":"ron"},{"tokens":[85,82,81]}]');
INSERT INTO "events" VALUES(1,27,'[27,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":" is"},{"tokens":[224,76,86]}]');
INSERT INTO "events" VALUES(1,28,'[28,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":" a"},{"tokens":[224,68,224]}]');
INSERT INTO "events" VALUES(1,29,'[29,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":" wad"},{"tokens":[90,68,71]}]');
INSERT INTO "events" VALUES(1,30,'[30,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":"ing"},{"tokens":[76,81,74]}]');
INSERT INTO "events" VALUES(1,31,'[31,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":" bi"},{"tokens":[224,69,76]}]');
INSERT INTO "events" VALUES(1,32,'[32,"701a66954c52",{"type":"delta","turn":"a9f576fe","text":"rd"},{"tokens":[85,71,3]}]');
INSERT INTO "events" VALUES(1,33,'[33,"701a66954c52",{"type":"turn.done","turn":"a9f576fe","message":{"id":"JrXJYG2NTHkm","parent":"SRh2bPiGBeZY","turn":"a9f576fe","role":"assistant","content":"A heron is a wading bird","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":433,"cached_tokens":384,"completion_tokens":25,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":24.45,"total_ms":276.07}}},null]');
INSERT INTO "events" VALUES(1,34,'[34,"f5f761b4e534",{"type":"turn.started","turn":"41e364eacafa783b","messages":[{"id":"hujhtdSAgFJq","parent":"2Pk5SleGra5-","turn":"2ae4ccdf","role":"assistant","content":"Flamingos 🦩","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":259,"cached_tokens":0,"completion_tokens":15,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":113.31,"total_ms":270.45},"metadata":{"rating":5},"summary":"Notes on birds."},{"id":"JrXJYG2NTHkm","parent":"SRh2bPiGBeZY","turn":"a9f576fe","role":"assistant","content":"A heron is a wading bird","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":433,"cached_tokens":384,"completion_tokens":25,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":24.45,"total_ms":276.07}}],"amends":true},null]');
INSERT INTO "events" VALUES(1,35,'[35,"f5f761b4e534",{"type":"turn.done","turn":"41e364eacafa783b","message":{"id":"JrXJYG2NTHkm","parent":"SRh2bPiGBeZY","turn":"a9f576fe","role":"assistant","content":"A heron is a wading bird","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":433,"cached_tokens":384,"completion_tokens":25,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":24.45,"total_ms":276.07}},"amends":true},null]');
INSERT INTO "events" VALUES(2,1,'[1,"1c903ed30c07",{"type":"turn.started","turn":"10ebb694","messages":[{"id":"JJq345Z3sgfY","parent":"root","turn":"10ebb694","role":"user","content":"say penguin"},{"id":"E0PdGMRJTHhV","parent":"JJq345Z3sgfY","turn":"10ebb694","role":"assistant","content":"","reason":null,"model":"HuggingFaceTB/SmolLM2-360M-Instruct"}]},null]');
INSERT INTO "events" VALUES(2,2,'[2,"1c903ed30c07",{"type":"delta","turn":"10ebb694","text":"p"},{"tokens":[83],"first_token_ms":12.3}]');
INSERT INTO "events" VALUES(2,3,'[3,"1c903ed30c07",{"type":"delta","turn":"10ebb694","text":"eng"},{"tokens":[72,81,74]}]');
INSERT INTO "events" VALUES(2,4,'[4,"1c903ed30c07",{"type":"delta","turn":"10ebb694","text":"uin"},{"tokens":[88,76,81]}]');
INSERT INTO "events" VALUES(2,5,'[5,"1c903ed30c07",{"type":"turn.done","turn":"10ebb694","message":{"id":"E0PdGMRJTHhV","parent":"JJq345Z3sgfY","turn":"10ebb694","role":"assistant","content":"penguin","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":30,"cached_tokens":0,"completion_tokens":8,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":12.3,"total_ms":88.11}}},null]');
INSERT INTO "events" VALUES(3,1,'[1,"45c265945ec7",{"type":"turn.started","turn":"b532bf06","messages":[{"id":"__tNXbpBV-vy","parent":"root","turn":"b532bf06","role":"user","content":"go on"},{"id":"JB9ULJrcF0cV","parent":"__tNXbpBV-vy","turn":"b532bf06","role":"assistant","content":"","reason":null,"model":"HuggingFaceTB/SmolLM2-360M-Instruct"}]},null]');
INSERT INTO "events" VALUES(3,2,'[2,"45c265945ec7",{"type":"delta","turn":"b532bf06","text":"h"},{"tokens":[75],"first_token_ms":14.51}]');
INSERT INTO "events" VALUES(3,3,'[3,"45c265945ec7",{"type":"delta","turn":"b532bf06","text":"yql"},{"tokens":[92,84,79]}]');
INSERT INTO "events" VALUES(3,4,'[4,"45c265945ec7",{"type":"delta","turn":"b532bf06","text":"srw"},{"tokens":[86,85,90]}]');
INSERT INTO "events" VALUES(3,5,'[5,"45c265945ec7",{"type":"delta","turn":"b532bf06","text":"ehs"},{"tokens":[72,75,86]}]');
INSERT INTO "events" VALUES(3,6,'[6,"45c265945ec7",{"type":"delta","turn":"b532bf06","text":"ewv"},{"tokens":[72,90,89]}]');
INSERT INTO "events" VALUES(3,7,'[7,"45c265945ec7",{"type":"delta","turn":"b532bf06","text":"tfd"},{"tokens":[87,73,71]}]');
CREATE TABLE messages (
    place INTEGER PRIMARY KEY, session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    id TEXT NOT NULL, body TEXT NOT NULL,
    UNIQUE (session, id)
);
INSERT INTO "messages" VALUES(1,1,'jwDoh45YgsaE','{"id":"jwDoh45YgsaE","parent":"root","turn":"2ae4ccdf","role":"system","content":"Be brief.","options":{"tools":[{"type":"function","function":{"name":"weather"}}]}}');
INSERT INTO "messages" VALUES(2,1,'2Pk5SleGra5-','{"id":"2Pk5SleGra5-","parent":"jwDoh45YgsaE","turn":"2ae4ccdf","role":"user","content":"say Flamingos 🦩","metadata":{"page":1}}');
INSERT INTO "messages" VALUES(3,1,'hujhtdSAgFJq','{"id":"hujhtdSAgFJq","parent":"2Pk5SleGra5-","turn":"2ae4ccdf","role":"assistant","content":"Flamingos 🦩","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":259,"cached_tokens":0,"completion_tokens":15,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":113.31,"total_ms":270.45},"metadata":{"rating":5},"summary":"Notes on birds."}');
INSERT INTO "messages" VALUES(4,1,'SXkb0Iwy0dFN','{"id":"SXkb0Iwy0dFN","parent":"hujhtdSAgFJq","turn":"5406f66c","role":"user","content":"","erased":true}');
INSERT INTO "messages" VALUES(5,1,'2JE1n3a6svTm','{"id":"2JE1n3a6svTm","parent":"SXkb0Iwy0dFN","turn":"5406f66c","role":"assistant","content":"a mistake","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":307,"cached_tokens":273,"completion_tokens":10,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":23.54,"total_ms":121.32}}');
INSERT INTO "messages" VALUES(6,1,'m6E5yasn60Mq','{"id":"m6E5yasn60Mq","parent":"2JE1n3a6svTm","turn":"35ec4bbb","role":"user","content":"say 日本語の鳥"}');
INSERT INTO "messages" VALUES(7,1,'BslaAEQjwWWz','{"id":"BslaAEQjwWWz","parent":"m6E5yasn60Mq","turn":"35ec4bbb","role":"assistant","content":"日本語の鳥","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":369,"cached_tokens":0,"completion_tokens":16,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":126.84,"total_ms":286.32}}');
INSERT INTO "messages" VALUES(8,1,'SRh2bPiGBeZY','{"id":"SRh2bPiGBeZY","parent":"BslaAEQjwWWz","turn":"a9f576fe","role":"user","content":"say A heron is a wading bird"}');
INSERT INTO "messages" VALUES(9,1,'JrXJYG2NTHkm','{"id":"JrXJYG2NTHkm","parent":"SRh2bPiGBeZY","turn":"a9f576fe","role":"assistant","content":"A heron is a wading bird","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":433,"cached_tokens":384,"completion_tokens":25,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":24.45,"total_ms":276.07}}');
INSERT INTO "messages" VALUES(10,2,'JJq345Z3sgfY','{"id":"JJq345Z3sgfY","parent":"root","turn":"10ebb694","role":"user","content":"say penguin"}');
INSERT INTO "messages" VALUES(11,2,'E0PdGMRJTHhV','{"id":"E0PdGMRJTHhV","parent":"JJq345Z3sgfY","turn":"10ebb694","role":"assistant","content":"penguin","reason":"stop","model":"HuggingFaceTB/SmolLM2-360M-Instruct","usage":{"prompt_tokens":30,"cached_tokens":0,"completion_tokens":8,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":12.3,"total_ms":88.11}}');
INSERT INTO "messages" VALUES(12,3,'__tNXbpBV-vy','{"id":"__tNXbpBV-vy","parent":"root","turn":"b532bf06","role":"user","content":"go on"}');
INSERT INTO "messages" VALUES(13,3,'JB9ULJrcF0cV','{"id":"JB9ULJrcF0cV","parent":"__tNXbpBV-vy","turn":"b532bf06","role":"assistant","content":"","reason":null,"model":"HuggingFaceTB/SmolLM2-360M-Instruct"}');
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY, owner TEXT NOT NULL, id TEXT NOT NULL, writer TEXT NOT NULL,
    title TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL, meta TEXT NOT NULL, metadata TEXT, bloom BLOB,
    UNIQUE (owner, id)
);
INSERT INTO "sessions" VALUES(1,'ann','birds','f5f761b4e534','say Flamingos 🦩',1.79887884760880327221e+09,1.79887884858385825159e+09,'{"model":"HuggingFaceTB/SmolLM2-360M-Instruct","created":1798878847.6088033,"updated":1798878848.5838583,"head":"JrXJYG2NTHkm","size":1762,"usage":{"prompt_tokens":1368,"cached_tokens":657,"completion_tokens":66,"proposed_tokens":0,"accepted_tokens":0},"cache":{"host":"server","device":"cpu"},"running":null}','{"ticket":7}',X'FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF');
INSERT INTO "sessions" VALUES(2,'bob','birds','1c903ed30c07','say penguin',1.79887884859361839298e+09,1.79887884868174910543e+09,'{"model":"HuggingFaceTB/SmolLM2-360M-Instruct","created":1798878848.5936184,"updated":1798878848.681749,"head":"E0PdGMRJTHhV","size":349,"usage":{"prompt_tokens":30,"cached_tokens":0,"completion_tokens":8,"proposed_tokens":0,"accepted_tokens":0},"cache":{"host":"server","device":"cpu"},"running":null}',NULL,X'0000000000000000000000000000000000000000000000000000000001000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000020000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000800000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000800000000000000000000000000000000000000000000000000000000000080000000000000000000000000000000000000000000000000000000000000000000100000000000000000000000000000000000000000000000000000000000000');
INSERT INTO "sessions" VALUES(3,'ann','running','45c265945ec7','go on',1.79887884869531869888e+09,1.79887884869551157957e+09,'{"model":"HuggingFaceTB/SmolLM2-360M-Instruct","created":1798878848.6953187,"updated":1798878848.6955116,"head":"JB9ULJrcF0cV","size":336,"usage":{},"cache":null,"running":{"options":{"max_tokens":200,"temperature":0.0,"seed":7132196707553528830,"draft_tokens":15},"date":"2027-01-02","model":"parrot","prompt":"b2794cc7cc0f5f6acdbeb7f1","prompt_tokens":24,"opening_length":0,"dropped":0,"started":1798878848.6953187,"reply":true,"recovered_at":null,"tried_alone":false,"cancelled":false}}',NULL,NULL);
CREATE TABLE turns (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (session, key)
) WITHOUT ROWID;
INSERT INTO "turns" VALUES(1,'2ae4ccdf','e1cb717fb2ee6754f9eb39a5 hujhtdSAgFJq');
INSERT INTO "turns" VALUES(1,'35ec4bbb','a389ac2e3f2720b0273792ed BslaAEQjwWWz');
INSERT INTO "turns" VALUES(1,'5406f66c','- 2JE1n3a6svTm');
INSERT INTO "turns" VALUES(1,'a9f576fe','fc32bd2d425a3575df3283b1 JrXJYG2NTHkm');
INSERT INTO "turns" VALUES(2,'10ebb694','2f4f89f3a91ed5b5513a4d16 E0PdGMRJTHhV');
INSERT INTO "turns" VALUES(3,'b532bf06','a2705c012a7c2ede12794b7a JB9ULJrcF0cV');
CREATE TABLE words (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, id TEXT NOT NULL, body BLOB NOT NULL,
    UNIQUE (session, id)
);
INSERT INTO "words" VALUES(1,'jwDoh45YgsaE',X'62652062726965662E');
INSERT INTO "words" VALUES(1,'2Pk5SleGra5-',X'73617920666C616D696E676F7320F09FA6A9');
INSERT INTO "words" VALUES(1,'hujhtdSAgFJq',X'666C616D696E676F7320F09FA6A9');
INSERT INTO "words" VALUES(1,'SXkb0Iwy0dFN',X'');
INSERT INTO "words" VALUES(1,'2JE1n3a6svTm',X'61206D697374616B65');
INSERT INTO "words" VALUES(1,'m6E5yasn60Mq',X'73617920E697A5E69CACE8AA9EE381AEE9B3A5');
INSERT INTO "words" VALUES(1,'BslaAEQjwWWz',X'E697A5E69CACE8AA9EE381AEE9B3A5');
INSERT INTO "words" VALUES(1,'SRh2bPiGBeZY',X'7361792061206865726F6E20697320776164696E672062697264');
INSERT INTO "words" VALUES(1,'JrXJYG2NTHkm',X'61206865726F6E20697320776164696E672062697264');
INSERT INTO "words" VALUES(2,'JJq345Z3sgfY',X'7361792070656E6775696E');
INSERT INTO "words" VALUES(2,'E0PdGMRJTHhV',X'70656E6775696E');
INSERT INTO "words" VALUES(3,'__tNXbpBV-vy',X'676F206F6E');
INSERT INTO "words" VALUES(3,'JB9ULJrcF0cV',X'');
CREATE INDEX sessions_by_owner ON sessions (owner, updated, id);
CREATE INDEX sessions_by_age ON sessions (updated);
COMMIT;
PRAGMA user_version = 2;
