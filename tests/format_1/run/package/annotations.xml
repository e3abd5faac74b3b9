<?xml version="1.0" encoding="utf-8"?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <size>6</size>
      <mode>annotation</mode>
      <labels>
        <label>
          <name>cola_can</name>
          <attributes>
            <attribute>
              <name>difficult</name>
              <mutable>False</mutable>
              <input_type>checkbox</input_type>
              <default_value>false</default_value>
              <values>false</values>
            </attribute>
          </attributes>
        </label>
        <label>
          <name>lime_can</name>
          <attributes>
            <attribute>
              <name>difficult</name>
              <mutable>False</mutable>
              <input_type>checkbox</input_type>
              <default_value>false</default_value>
              <values>false</values>
            </attribute>
          </attributes>
        </label>
        <label>
          <name>water_bottle</name>
          <attributes>
            <attribute>
              <name>difficult</name>
              <mutable>False</mutable>
              <input_type>checkbox</input_type>
              <default_value>false</default_value>
              <values>false</values>
            </attribute>
          </attributes>
        </label>
        <label>
          <name>juice_bottle</name>
          <attributes>
            <attribute>
              <name>difficult</name>
              <mutable>False</mutable>
              <input_type>checkbox</input_type>
              <default_value>false</default_value>
              <values>false</values>
            </attribute>
          </attributes>
        </label>
        <label>
          <name>milk_carton</name>
          <attributes>
            <attribute>
              <name>difficult</name>
              <mutable>False</mutable>
              <input_type>checkbox</input_type>
              <default_value>false</default_value>
              <values>false</values>
            </attribute>
          </attributes>
        </label>
        <label>
          <name>cocoa_carton</name>
          <attributes>
            <attribute>
              <name>difficult</name>
              <mutable>False</mutable>
              <input_type>checkbox</input_type>
              <default_value>false</default_value>
              <values>false</values>
            </attribute>
          </attributes>
        </label>
      </labels>
    </task>
  </meta>
  <image id="0" name="train_0015.jpg" width="320" height="240" status="doubtful">
    <box label="juice_bottle" source="auto" occluded="0" xtl="203.34" ytl="59.3" xbr="247.18" ybr="135.59" />
    <box label="lime_can" source="auto" occluded="0" xtl="60.64" ytl="111.64" xbr="102.18" ybr="175.98" />
    <box label="lime_can" source="auto" occluded="0" xtl="117.44" ytl="111.72" xbr="154.44" ybr="174.09" />
    <box label="lime_can" source="auto" occluded="0" xtl="155.34" ytl="107.05" xbr="194.49" ybr="169.95" />
  </image>
  <image id="1" name="train_0017.jpg" width="320" height="240" status="doubtful">
    <box label="lime_can" source="auto" occluded="0" xtl="7.43" ytl="102.86" xbr="46.67" ybr="164.86" />
    <box label="cola_can" source="auto" occluded="0" xtl="91.55" ytl="145.85" xbr="136.23" ybr="212.92" />
    <box label="lime_can" source="auto" occluded="0" xtl="245.8" ytl="107.28" xbr="289.83" ybr="182.41" />
    <box label="cola_can" source="auto" occluded="0" xtl="117.59" ytl="94.07" xbr="155.79" ybr="152.63" />
    <box label="cola_can" source="auto" occluded="0" xtl="150.08" ytl="129.62" xbr="188.77" ybr="189.48" />
  </image>
  <image id="2" name="train_0018.jpg" width="320" height="240" status="doubtful">
    <box label="juice_bottle" source="auto" occluded="0" xtl="92.42" ytl="74.76" xbr="134.72" ybr="166.73" />
    <box label="lime_can" source="auto" occluded="0" xtl="240.92" ytl="147.62" xbr="283.61" ybr="215.79" />
    <box label="lime_can" source="auto" occluded="0" xtl="191.99" ytl="95.16" xbr="232.65" ybr="157.64" />
    <box label="juice_bottle" source="auto" occluded="0" xtl="64.44" ytl="92.27" xbr="127.52" ybr="178.13" />
  </image>
  <image id="3" name="train_0021.jpg" width="320" height="240" status="doubtful">
    <box label="cola_can" source="auto" occluded="0" xtl="163.39" ytl="102.67" xbr="210.12" ybr="174.94" />
    <box label="juice_bottle" source="auto" occluded="0" xtl="204.79" ytl="92.24" xbr="250.13" ybr="191.8" />
    <box label="lime_can" source="auto" occluded="0" xtl="9.18" ytl="115.4" xbr="52.87" ybr="185.18" />
  </image>
  <image id="4" name="train_0022.jpg" width="320" height="240" status="doubtful">
    <box label="cola_can" source="auto" occluded="0" xtl="188.39" ytl="107.98" xbr="231.24" ybr="181.19" />
    <box label="lime_can" source="auto" occluded="0" xtl="135.81" ytl="141.97" xbr="177.05" ybr="205.95" />
    <box label="lime_can" source="auto" occluded="0" xtl="215.99" ytl="57.46" xbr="268.11" ybr="137.57" />
  </image>
  <image id="5" name="train_0023.jpg" width="320" height="240" status="doubtful">
    <box label="cola_can" source="auto" occluded="0" xtl="242.84" ytl="74.98" xbr="291.16" ybr="152.99" />
    <box label="water_bottle" source="auto" occluded="0" xtl="32.96" ytl="39.31" xbr="83.21" ybr="141.71" />
    <box label="water_bottle" source="auto" occluded="0" xtl="216.27" ytl="47.25" xbr="257.4" ybr="136.96" />
    <box label="lime_can" source="auto" occluded="0" xtl="125.67" ytl="77.58" xbr="163.45" ybr="137.24" />
    <box label="cola_can" source="auto" occluded="0" xtl="224.18" ytl="51.65" xbr="278.95" ybr="152.26" />
  </image>
</annotations>
